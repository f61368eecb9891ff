"""Metrics, the watchdog and goodput."""
