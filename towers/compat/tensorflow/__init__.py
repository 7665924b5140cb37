"""TensorFlow's private parts, and workarounds for it."""
