"""The operators. Import them from `airflow_ipu`."""
