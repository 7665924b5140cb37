"""The tower builder, the variable device and the gradient averager."""
