"""Keras's private parts, and workarounds for it."""
