from airflow.plugins_manager import AirflowPlugin


class IPUPlugin(AirflowPlugin):
    name = "ipu"
