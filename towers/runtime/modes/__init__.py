"""The variable modes: `interface.py`, a file named after each mode, and what they share."""
