"""Where TensorFlow would put each op, why, and what would stop it."""
