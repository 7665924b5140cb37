"""A SavedModel's fingerprint, which has no public writer, and its Session loader, whose public name warns."""

from tensorflow.python.saved_model.fingerprinting_utils import write_fingerprint
from tensorflow.python.saved_model.loader_impl import SavedModelLoader

__all__ = ["SavedModelLoader", "write_fingerprint"]
