import sys

if "api-server" in sys.argv:
    from airflow_ipu.admin import reaper, sweeper

    reaper.NO_TASK_SECONDS, sweeper.TIDY_SECONDS = 10, 20
