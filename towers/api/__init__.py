"""The compiled step: one trace, N towers."""
