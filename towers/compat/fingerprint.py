"""A SavedModel's fingerprint, which only `tf.saved_model.save` writes publicly."""

from tensorflow.python.saved_model.fingerprinting_utils import write_fingerprint

__all__ = ["write_fingerprint"]
