"""Copies of a saved model for other devices."""
