from airflow_ipu.cli import main

main()
