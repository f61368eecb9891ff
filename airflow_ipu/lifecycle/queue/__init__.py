"""Tickets, and whose turn it is."""
