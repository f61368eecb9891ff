"""Airflow as people run it. `make deployment` runs these tests."""
