"""Chooses a sharding for every value of a trace, and rewrites the trace for one shard, with collectives."""
