"""The life cycle: submit, follow, finish. One asynchronous implementation, with no Airflow."""
