"""The bases of every record that is stored."""

from __future__ import annotations

import json
from typing import Any, TypeVar, cast, dataclass_transform

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError
from pydantic.dataclasses import dataclass

T = TypeVar("T")
S = TypeVar("S", bound="Stored")


def stored_as(key: str, name: str, default: Any) -> Any:
    """A field that has been given a better name since its key was first stored."""
    return Field(default, validation_alias=AliasChoices(key, name), serialization_alias=key)


class Record(BaseModel):
    model_config = ConfigDict(defer_build=True, serialize_by_alias=True)


@dataclass_transform(kw_only_default=True)
def compact_record(cls: type[T]) -> type[T]:
    """For a part of a record that a triggerer holds by the thousand. It is stored alike, but has slots."""
    return cast(type[T], dataclass(cls, slots=True, kw_only=True, config=Record.model_config))


class Stored(Record):
    # A new field with a default needs no new format. A change that older code would misread does, and is refused by it.
    format: int = Field(default=1, le=1)

    def brief_json(self) -> str:
        """Without the fields that have their default, but never without the format."""
        fields = self.model_dump(mode="json", exclude_defaults=True)
        return json.dumps({"format": self.format} | fields, separators=(",", ":"))


def read(kind: type[S], text: str | None) -> S | None:
    """For a Variable, which is None also if it is spoilt: any task or user may have written it."""
    try:
        return kind.model_validate_json(text or "")
    except ValidationError:
        return None
