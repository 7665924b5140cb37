"""The trainer: config, loop, checkpoints, metrics and export."""
