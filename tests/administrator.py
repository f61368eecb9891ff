"""What most tests ask of a sandbox's API server. It goes over HTTP, since each kubectl takes a tenth of a second."""

import json
import ssl

import httpx

from airflow_ipu.sandbox.handle import wait_for

GROUP_OF_KIND = {"ipujobs": "/apis/graphcore.ai/v1alpha1", "jobs": "/apis/batch/v1", "deployments": "/apis/apps/v1"}
CORE_GROUP = "/api/v1"


def request(sandbox, method, path, body=None):
    """As the sandbox's administrator, whom faults of the API server's door do not affect."""
    config = json.loads((sandbox.home / "kubeconfig.sandbox").read_text())
    cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    response = httpx.request(
        method,
        cluster["server"] + path,
        json=body,
        headers={"Authorization": f"Bearer {user['token']}"},
        verify=ssl.create_default_context(cafile=cluster["certificate-authority"]),
        timeout=60,
        trust_env=False,
    )
    assert response.is_success, f"{method} {path}: {response.text}"
    return response.json()


def collection(namespace, kind):
    return f"{GROUP_OF_KIND.get(kind, CORE_GROUP)}/namespaces/{namespace}/{kind}"


def create_namespace(sandbox, name):
    request(sandbox, "POST", f"{CORE_GROUP}/namespaces", {"metadata": {"name": name}})


def list_objects(sandbox, namespace, kind):
    return request(sandbox, "GET", collection(namespace, kind))["items"]


def remove_jobs(sandbox, namespace):
    """Deletes every IPUJob, and waits until those have gone. A task that still runs may make another."""
    deleted = {job["metadata"]["uid"] for job in request(sandbox, "DELETE", collection(namespace, "ipujobs"))["items"]}

    def have_gone():
        return deleted.isdisjoint(job["metadata"]["uid"] for job in list_objects(sandbox, namespace, "ipujobs"))

    wait_for(have_gone, f"the jobs in {namespace} to go")
