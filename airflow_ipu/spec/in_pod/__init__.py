"""Programs that run in a job's containers. They travel as text in its commands, so they import only each other."""

import re
from pathlib import Path

# A module of the project, such as select.py, must not hide one that the program itself imports.
_OWN_IMPORTS_FIRST = "import sys; sys.path[:] = filter(None, sys.path)\n"


def text_of(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


def git_functions() -> str:
    return text_of("describe_commit.sh") + text_of("fetch_commit.sh")


def python_command(name: str) -> list[str]:
    """Runs the program, with the text of each neighbour that it imports in place of the first such import."""
    included: set[str] = set()

    def with_neighbours(name: str) -> str:
        if name in included:
            return ""
        included.add(name)
        imports = rf"^from {__name__}\.(\w+) import .*$"
        return re.sub(imports, lambda found: with_neighbours(f"{found[1]}.py"), text_of(name), flags=re.M)

    return ["python3", "-c", _OWN_IMPORTS_FIRST + with_neighbours(name)]
