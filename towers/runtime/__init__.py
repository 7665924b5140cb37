"""Builds a schedule's ops and runs them: variable modes, collectives, micro-batches and workers."""
