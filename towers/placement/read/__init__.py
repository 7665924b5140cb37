"""Saved models, events files and logs, parsed into graphs. Nothing here runs a model."""
