"""Reads and writes what a task keeps in Airflow."""
