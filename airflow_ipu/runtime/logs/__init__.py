"""Follows pods' logs, and writes the task's."""
