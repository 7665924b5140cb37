"""Sharding rules: for each op, which dimensions of its inputs and outputs correspond, as in an einsum.

Sharding propagation and shape inference both read them. An op without a rule runs on all-gathered inputs.
"""
