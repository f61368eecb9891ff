"""Follows a job until there is a verdict on it."""
