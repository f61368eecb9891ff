"""Waits for a turn in the queue. tickets.py has the rules."""
