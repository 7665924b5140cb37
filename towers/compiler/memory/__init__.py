"""Predicts a step's peak memory on each GPU, and finds the number of micro-batches with which it fits."""
