"""Airflow's stores for one task instance, in memory."""

from airflow_ipu.lifecycle.task.ownership import TaskFacts


class MemoryAirflow:
    def __init__(self, before_set=lambda key, text: None):
        self.places, self.before_set = {"state": {}, "xcom": {}, "variable": {}}, before_set
        self.states = {}

    async def get(self, place, key):
        return self.places[place].get(key)

    async def set(self, place, key, text):
        self.before_set(key, text)
        self.places[place][key] = text

    async def delete_variable(self, key):
        self.places["variable"].pop(key, None)

    async def delete_xcom(self, key):
        self.places["xcom"].pop(key, None)

    async def task_facts(self):
        return TaskFacts("running")

    async def sibling_states(self):
        return self.states
