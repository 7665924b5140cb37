"""The entry points: `function`, `tower_fn`, `parallelize` and `verify`. Arguments go in, and results come out."""
