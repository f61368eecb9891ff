"""Runs first in each Python process that a test starts. It nearly halves the cost of importing Airflow."""

import atexit
import gc

# Importing Airflow makes several hundred thousand objects, and almost none of them is garbage.
gc.set_threshold(1_000_000, 20, 100)
# Python would otherwise go through all of them again as it exits.
atexit.register(gc.freeze)
