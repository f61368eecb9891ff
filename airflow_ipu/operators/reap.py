from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow_ipu.integration import lookups, settings
from airflow_ipu.operators.base import IPUBaseOperator

if TYPE_CHECKING:
    from airflow_ipu.admin.reaper import Finding
    from airflow_ipu.lifecycle.ownership import TaskFacts
    from airflow_ipu.spec.naming import TaskRef


def _look_up(task: TaskRef) -> TaskFacts | None:
    from airflow_ipu.lifecycle.ownership import TaskFacts

    exists, state = lookups.task_state(task)
    return TaskFacts(state, lookups.run_state(task)) if exists else None


class IPUReapOperator(IPUBaseOperator):
    """Deletes jobs whose task has ended, and services past their `max_lifetime`. Returns their names.

    :param dry_run: Only say what would be deleted.
    """

    def __init__(self, *, dry_run: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # BaseOperator has a method of the argument's name.
        self.only_report = dry_run

    def execute(self, context: Any) -> list[str]:
        from airflow_ipu.admin.reaper import account_for, reap, reap_records
        from airflow_ipu.integration import telemetry
        from airflow_ipu.integration.store import VARIABLES
        from airflow_ipu.lifecycle.records import JobRef

        installation = settings.installation()

        async def work() -> list[Finding]:
            cluster = await self._clusters.get(self._conn_id)
            place = JobRef(conn_id=self._conn_id, namespace=await cluster.namespace(self.namespace))
            return await reap(cluster, place, installation, _look_up, self.only_report)

        findings = self._run(work)
        account_for(findings, VARIABLES)
        for finding in findings:
            self.log.info("%s", finding.line(self.only_report))
        for line in reap_records(VARIABLES, _look_up, self.only_report):
            self.log.info("%s", line)
        names = [finding.job.name for finding in findings if finding.orphan]
        telemetry.record_reaped(0 if self.only_report else len(names))
        return names
