"""`code=`: where a job's code comes from, and the record of what was taken from there."""

from __future__ import annotations

import os
import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, field_validator, model_validator

from airflow_ipu.spec.validation import ObjectName, Options, Text

_GIT_URL = re.compile(r"(https?|ssh|git|file)://\S+|[\w.-]+@[\w.-]+:\S+")
_NOT_FOUND = re.compile(r"No such file|No module named|not ?found|does not exist", re.I)
_PASSWORD_IN_URL = re.compile(r"^\w+://[^/@]*:[^/]*@|^https?://[^/@]{30,}@")


class Code(Options):
    """A folder, or a commit of a git repository. The job's command starts in a writable copy of it.

    :param path: The folder, absolute or relative to the DAG file.
    :param exclude: What to leave out, as patterns of a `.gitignore`.
    :param requirements: What to install first. An item that ends in `.txt` or `.in` is a file of the code, and any
        other is a line for pip.
    :param git: The repository's URL, in place of `path`.
    :param ref: A branch, a tag or a commit. The default is the repository's `HEAD`.
    :param subdir: The one folder of the repository to send.
    :param secret: The Kubernetes Secret that holds the repository's token or SSH key.
    """

    path: Text | None = None
    exclude: list[str] = []
    requirements: list[str] = []
    git: Text | None = None
    ref: Text | None = None
    subdir: Text | None = None
    secret: ObjectName | None = None

    def __init__(self, path: str | os.PathLike[str] | None = None, **fields: Any) -> None:
        super().__init__(**fields if path is None else {"path": path, **fields})

    @field_validator("path", "git", "ref", "subdir")
    @classmethod
    def _not_empty(cls, text: str | None) -> str | None:
        if text is not None and (not text.strip() or "\0" in text):
            raise ValueError("is empty, or holds a NUL character")
        return text and text.strip()

    @field_validator("exclude", "requirements", mode="before")
    @classmethod
    def _paths_are_text(cls, given: Any) -> Any:
        items = given if isinstance(given, list | tuple) else [] if given is None else [given]
        return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]

    @field_validator("git")
    @classmethod
    def _holds_no_password(cls, url: str | None) -> str | None:
        if url and _PASSWORD_IN_URL.search(url):
            raise ValueError("must hold no password or token; put it in a Kubernetes Secret, and name that as secret")
        if url and "{{" not in url and not (_GIT_URL.fullmatch(url) or url.startswith("/")):
            raise ValueError("must be a repository's URL, such as https://example.com/team/models.git")
        return url

    @field_validator("ref")
    @classmethod
    def _names_a_commit(cls, ref: str | None) -> str | None:
        if ref and "{{" not in ref and re.search(r"^[-+^]|[\s:*?\[\\]", ref):
            raise ValueError(f"must be a branch, a tag or a commit, not {ref!r}")
        return ref

    @field_validator("subdir")
    @classmethod
    def _stays_inside(cls, subdir: str | None) -> str | None:
        if subdir and ".." in PurePosixPath(subdir).parts:
            raise ValueError("must be a folder inside the repository")
        return "/".join(PurePosixPath((subdir or "").lstrip("/")).parts) or None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.path is None) == (self.git is None):
            raise ValueError("give either path or git")
        if self.path and _GIT_URL.fullmatch(self.path):
            raise ValueError("a repository is given as Code(git=...), and not as a path")
        if self.path and (self.ref or self.subdir or self.secret):
            raise ValueError("ref, subdir and secret go with git, and not with path")
        return self

    @property
    def requirement_files(self) -> list[str]:
        return [item for item in self.requirements if item.endswith((".txt", ".in")) and not item.startswith("-")]

    @property
    def requirement_lines(self) -> list[str]:
        """As pip reads them from a file."""
        files = self.requirement_files
        return [f'-r "{item}"' if item in files else item for item in self.requirements]


def _path_alone(value: Any) -> Any:
    return {"path": value} if isinstance(value, str | os.PathLike) else value


CodeOrPath = Annotated[Code, BeforeValidator(_path_alone)]


class Snapshot(BaseModel):
    """The code that a task instance has taken. Its restarts and retries all run this. A stored format."""

    model_config = ConfigDict(defer_build=True)

    # Where it came from, with an absolute path and without the requirements, which may hold a secret.
    source: Code
    commit: str | None = None
    # Of the archive. None for a commit that is too large to send, which each worker clones.
    digest: str | None = None
    packed_bytes: int = 0
    # Tells its ConfigMaps from those of a deleted job of the same name, which may not have gone yet.
    token: str
    # The largest files and folders that were not sent.
    left_out: list[str] = []
    uses_lightning: bool = False

    def left_out_and_missed(self, lines: list[str]) -> str | None:
        """The one that a job's last lines say that it could not find."""
        complaints = "\n".join(line for line in lines if _NOT_FOUND.search(line))
        for name in self.left_out:
            as_path_or_module = re.escape(name.removesuffix(".py")).replace("/", "[/.]")
            if re.search(rf"(?<![\w.-]){as_path_or_module}(?![\w-])", complaints):
                return name
        return None

    @property
    def version(self) -> str:
        return self.commit or f"sha256:{self.digest}"
