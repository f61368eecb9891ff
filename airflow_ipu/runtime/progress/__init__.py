"""Reads a running job's output for its progress."""
