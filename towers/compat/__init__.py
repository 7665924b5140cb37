"""Workarounds for TensorFlow, Keras and slim, and every use of their private modules."""
