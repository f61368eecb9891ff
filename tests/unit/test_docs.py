"""The manual's samples run, its commands parse, and what it names exists."""

import argparse
import re
import shlex

import pytest
from airflow.sdk import DAG

import airflow_ipu
from airflow_ipu import cli
from airflow_ipu.provider_info import OPTIONS
from airflow_ipu.spec.options import Timeouts
from tests.support import ROOT

PAGES = {file.name: file for file in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
MANUAL = "".join(file.read_text() for file in PAGES.values())


@pytest.mark.parametrize(
    "sample", re.findall(r"```python\n(.*?)```", MANUAL, re.S), ids=range(MANUAL.count("```python"))
)
def test_a_sample_runs(sample, tmp_path):
    (file := tmp_path / "sample.py").write_text(sample)
    scope = {}
    with DAG("sample") as dag:
        exec(compile(sample, file, "exec"), scope)
    assert dag.tasks or "DAG" in scope or any(name in scope for name in ("rules", "trained", "wait_for"))


def test_shell_samples_parse():
    parser = argparse.ArgumentParser()
    cli._add(parser, cli.COMMANDS)
    commands = re.findall(
        r"airflow-ipu ([^|);\n]*)", "".join(re.findall(r"```sh\n(.*?)```", MANUAL.replace("\\\n", ""), re.S))
    )
    assert {parser.parse_args(shlex.split(command)).command.name for command in commands} == {
        "rbac",
        "doctor",
        "debug",
        "usage",
        "up",
        "down",
    }


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", PAGES[page].read_text())
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []


def test_every_public_name_and_setting_is_documented():
    assert [name for name in (*airflow_ipu.__all__, *OPTIONS) if name not in MANUAL] == []
    for name, default in Timeouts():
        assert f"| `{name}` | {'off' if default is None else format(default, ',')} |" in MANUAL


def test_troubleshooting_quotes_real_messages():
    source = "".join(file.read_text() for file in (ROOT / "airflow_ipu").rglob("*.py"))
    quoted = re.findall(r"^\| `([^`]+)` \|", PAGES["troubleshooting.md"].read_text(), re.M)
    assert [message for message in quoted if message not in source] == ["failed calling webhook"]
