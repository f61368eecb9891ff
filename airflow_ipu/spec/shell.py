"""Runs a command that was given as a string: it stops at its first failure, and its programs get SIGTERM.

Three scripts of in_pod/ follow each other: pass_signals.sh, run_string.sh, and prelude.sh in the string's own shell.
They need only a POSIX shell and /proc.
"""

from __future__ import annotations

import re
import shlex
import textwrap
from pathlib import PurePosixPath

from airflow_ipu.spec import in_pod

SHELL = ["/bin/sh", "-c"]
SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh")
MOST_WRITERS = 50
# The name that the first shell is given, by which a wrapped command is known again.
_NAME = "airflow-ipu"
# The texts go into variables, so that the command's own `pkill -f` matches none of its shells.
_EXPORT = 'export IPU_RUN_STRING="$1" IPU_PRELUDE="${2#-}" IPU_INTERPRETER="${3#-}"'
_ALONE = _EXPORT + """ IPU_PASS_SIGNALS="$4" IPU_COMMAND="$5"; exec /bin/sh -c 'eval "$IPU_PASS_SIGNALS"'"""
_AS_RANK = _EXPORT + """ IPU_COMMAND="$4"; exec /bin/sh -c 'eval "$IPU_RUN_STRING"'"""
_QUOTED = re.compile(r"""'[^']*+'|"(?:[^"\\$]|\\.|\$(?!\())*+"|\\\n|\d?>&\d""", re.S)
_SUBSTITUTION = re.compile(r"\$\([^()|]*+\)")
_SEPARATOR = re.compile(r"(\|\||\|\s*|[;&\n(`{])")
_FIRST_WORD = re.compile(r"\s*(?:(?:\w+=\S*|if|elif|then|else|while|until|do|time|!)\s+)*+([\w./][\w./+-]*)(?!\S)")


def literal(text: str) -> str:
    """`text` such that the kubelet's `$(NAME)` expansion gives it back."""
    return text.replace("$", "$$")


class ShellCommand(list[str]):
    """A command that was given as a string."""

    @classmethod
    def of(cls, text: str) -> ShellCommand:
        return cls([*SHELL, text])


def alone(command: list[str] | None) -> list[str] | None:
    """As the first process of its container, or of a shard. A list runs as it is."""
    if not isinstance(command, ShellCommand):
        return command
    *scripts, text = _arguments(command[-1])
    return [*SHELL, _ALONE, _NAME, *scripts, _script("pass_signals.sh"), text]


def as_rank(command: list[str] | None) -> list[str] | None:
    """Under mpirun, which itself signals all of a rank's processes."""
    return [*SHELL, _AS_RANK, _NAME, *_arguments(command[-1])] if isinstance(command, ShellCommand) else command


def as_typed(command: list[str]) -> str:
    """A pod's command as one would type it, without the scripts around it."""
    words = [word.replace("$$", "$") for word in command]
    is_string = any(word == "-c" and name in (_NAME, "sh") for word, name in zip(words, words[2:], strict=False))
    return words[-1] if (is_string and words[0] == SHELL[0]) or words[:-1] == SHELL else shlex.join(words)


def _arguments(text: str) -> list[str]:
    """A hyphen stands for nothing, since mpirun may drop an empty argument."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    interpreter = ""
    if text.lstrip().startswith("#!"):
        first, _, rest = text.lstrip().partition("\n")
        interpreter = " ".join(first[2:].split())
        # A script in a DAG file is often indented, and its first line may not be.
        text = f"{first}\n{textwrap.dedent(rest)}"
    prelude = ""
    if not interpreter or any(PurePosixPath(word).name in SHELLS for word in interpreter.split()):
        prelude = f"ipu_writers='{' '.join(_writers(text))}'\n{_script('prelude.sh')}"
    return [_script("run_string.sh"), prelude or "-", interpreter or "-", text]


def _writers(text: str) -> list[str]:
    """The programs that seem to write to a reader which may leave early. For one that is missed, SIGPIPE fails."""
    parts = _SEPARATOR.split(_QUOTED.sub(" ", _SUBSTITUTION.sub("x", text)))
    names: list[str] = []
    is_read_in_part = False
    for after, reader, writer in zip(parts[-2::-2], parts[:0:-2], parts[-3::-2], strict=True):
        is_read_in_part = after.strip() == "|" and (is_read_in_part or reader.split()[:1] != ["tee"])
        if is_read_in_part and (word := _FIRST_WORD.match(writer)):
            names.append(word[1])
    return list(dict.fromkeys(names))[:MOST_WRITERS]


def _script(name: str) -> str:
    """Less its comments, since each job's manifest carries it."""
    return re.sub(r"^ *#.*\n", "", in_pod.text_of(name), flags=re.M)
