"""Manual regions: the per-shard function of `tower_fn`, lowered into the same program as `function`'s."""
