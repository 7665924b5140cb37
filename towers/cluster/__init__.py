"""Several processes as one job: joining it, the collectives across workers, failures, and the launcher."""
