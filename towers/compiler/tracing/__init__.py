"""Has `tf.function` trace a step on the global batch, and says which of its arguments are the batch."""
