"""The tutorial's own files and commands, run as a reader would run them."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT, needs_dag_test


@needs_dag_test
def test_the_tutorial_trains_resumes_and_serves(tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text()
    for text, path in re.findall(r"```\w+\n(# (dags/\S+)\n.*?)```", page, re.S):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    commands = "".join(re.findall(r"```sh\n(.*?)```", page, re.S))
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("AIRFLOW__", "AIRFLOW_CONN", "KUBE"))
    }
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    run = subprocess.run(["bash", "-c", commands], cwd=tmp_path, env=env, capture_output=True, text=True, check=False)

    output = run.stdout + run.stderr
    assert sorted(set(map(int, re.findall(r"step (\d+) loss", output)))) == list(range(1, 21)), output
    assert '"result":{"slope":3.0}' in run.stdout, output
    assert "A crash, to show" in output, output
    assert "The model says 42.0" in output, output
    assert re.search(r"DagRun Finished: .*state=success", output), output
