"""Predicts the placement and the memory of a config's step, for GPUs that need not be there."""
