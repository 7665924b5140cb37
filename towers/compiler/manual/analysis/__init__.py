"""Decides, from a sharding plan, whether a manual region's per-shard results merge into those of the global batch."""
