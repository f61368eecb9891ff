"""Carries out a task's actions. Start with worker.py."""
