"""Turns a traced step into a schedule for the towers, and runs nothing. `pipeline.py` lists the stages in order."""
