"""The user's function, traced with its backward pass and read into nodes."""
