"""The placement of a config's step, on GPUs that need not be there."""
