"""What tf-slim and other `get_variable` models need."""
