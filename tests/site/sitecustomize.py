"""Runs first in each Python process that a test starts. With fewer collections, Airflow starts a quarter sooner."""

import gc

gc.set_threshold(50_000, 20, 100)
