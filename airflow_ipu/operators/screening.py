"""Keeps secrets off the Rendered Templates page. Airflow masks only five levels deep, and a pod's `env` lies deeper."""

from __future__ import annotations

from typing import Any

from pydantic import SecretStr

from airflow_ipu import compat
from airflow_ipu.core.masking import is_named_secret

# Down to here, text stays text, and Airflow masks only the secret part of it.
SHALLOW = 3


def screened(value: Any, depth: int = 0, name: str = "") -> Any:
    """`value`, with each deep text that holds a secret in a form that Airflow shows as stars."""
    if type(value) is dict:
        names = {"value": str(value.get("name"))}
        return {key: screened(item, depth + 1, names.get(key, "")) for key, item in value.items()}
    if type(value) is list:
        return [screened(item, depth + 1) for item in value]
    if isinstance(value, str) and depth > SHALLOW and (is_named_secret(name, value) or compat.redact(value) != value):
        return SecretStr(value)
    return value


def revealed(value: Any) -> Any:
    if type(value) is dict:
        return {key: revealed(item) for key, item in value.items()}
    if type(value) is list:
        return [revealed(item) for item in value]
    return value.get_secret_value() if isinstance(value, SecretStr) else value
