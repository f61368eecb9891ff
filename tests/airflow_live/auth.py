from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class OneDagAuthManager(SimpleAuthManager):
    """The user `guest` may read only one DAG."""

    def is_authorized_dag(self, *, method, user, access_entity=None, details=None):
        if user.username == "guest" and details and details.id not in (None, "gated_blocking"):
            return False
        return super().is_authorized_dag(method=method, user=user, access_entity=access_entity, details=details)
