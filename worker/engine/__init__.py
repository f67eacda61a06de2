"""Continuous batching: a step is plan, run, record."""
