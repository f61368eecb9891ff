"""Runs whenever an IPUJob labelled example=greet succeeds, whoever submitted it."""

from airflow.sdk import DAG, Asset, AssetWatcher, task

from airflow_ipu import IPUJobFinishedTrigger

watcher = AssetWatcher(name="greetings", trigger=IPUJobFinishedTrigger(label_selector="example=greet"))
greetings = Asset("ipu_greetings", watchers=[watcher])

with DAG("ipu_on_finish", schedule=[greetings], doc_md=__doc__):

    @task
    def announce(triggering_asset_events=None):
        return [event.extra["payload"]["name"] for event in triggering_asset_events[greetings]]

    announce()
