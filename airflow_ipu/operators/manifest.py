from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_ipu import settings
from airflow_ipu.core.naming import Owner
from airflow_ipu.core.options import RunOptions
from airflow_ipu.core.validation import plain_data
from airflow_ipu.operators.base import spec_errors
from airflow_ipu.operators.pool import claim_pool
from airflow_ipu.operators.running import IPURunOperator
from airflow_ipu.operators.templating import is_known

if TYPE_CHECKING:
    from airflow_ipu.core.plan import Plan


class IPUJobOperator(IPURunOperator):
    """Runs an IPUJob from its manifest: a dict, YAML or JSON text, or a file's path. All are templated."""

    template_fields: Sequence[str] = ("manifest", *IPURunOperator.template_fields)
    template_fields_renderers = {"manifest": "yaml"}

    def __init__(
        self, *, manifest: dict[str, Any] | str | os.PathLike[str], ipu_pool: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.manifest = plain_data(manifest)
        self.ipu_pool = ipu_pool
        with spec_errors(self.task_id):
            options = self._options(parsing=True)
            job = self._job(None) if is_known(self.manifest) else None
            if job:
                self._plan_job(job, options, Owner.nobody())
            size = (
                {"ipus": job["spec"]["ipusPerJobInstance"], "instances": job["spec"]["jobInstances"]}
                if job
                else {"ipus": None}
            )
            claim_pool(self, {"ipu_pool": ipu_pool, **size})

    def _job(self, context: Any) -> dict[str, Any] | None:
        """The clean manifest. With no context, None for a file that is not there yet or that needs rendering."""
        from airflow_ipu.core.manifest import clean_manifest, find_file, is_path, read_file

        if not is_path(self.manifest):
            return clean_manifest(self.manifest, settings.max_ipus())
        folders = [self.dag.folder, *(self.dag.template_searchpath or ())] if self.has_dag() else ["."]
        if context is None and not find_file(self.manifest, folders):
            return None
        text = read_file(self.manifest, folders)
        if context is None and not is_known(text):
            return None
        rendered = text if context is None else self.render_template([text], context)[0]
        return clean_manifest(rendered, settings.max_ipus(), origin=str(self.manifest))

    def _plan(self, options: RunOptions, owner: Owner, context: Any) -> Plan:
        job = self._job(context)
        assert job
        return self._plan_job(job, options, owner)

    def _plan_job(self, job: dict[str, Any], options: RunOptions, owner: Owner) -> Plan:
        from airflow_ipu.core.plan import plan_manifest

        return plan_manifest(job, options, owner, self._conn_id, self.namespace)
