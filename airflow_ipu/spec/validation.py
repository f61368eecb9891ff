"""Field types that accept values as users type them, and errors that name the field."""

from __future__ import annotations

import difflib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from airflow_ipu.spec.naming import PREFIX


class InvalidSpec(ValueError):
    """What the user asked for can never run. The message names the field and the fix."""


def spelt_as(value: Any, words: Iterable[str]) -> Any:
    """The one of `words` that `value` spells in another case, or else `value`."""
    plain = re.sub(r"[-_ ]", "", value).lower() if isinstance(value, str) else None
    return next((word for word in words if word.lower() == plain), value)


def suggestion(word: str, known: Iterable[str], plural: str = "fields") -> str:
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return (
        f"did you mean {by_lower[close[0]]}?" if close else f"the {plural} are {', '.join(sorted(by_lower.values()))}"
    )


def _as_text(value: Any) -> Any:
    if value is None or isinstance(value, str | bytes):
        return value
    return json.dumps(value, default=_as_json) if isinstance(value, dict | Sequence) else str(value)


def _as_json(value: Any) -> Any:
    # The results of a mapped task arrive as a lazy sequence.
    return list(value) if isinstance(value, Sequence) and not isinstance(value, bytes) else str(value)


def _as_seconds(value: Any) -> Any:
    if isinstance(value, str) and re.search(r"\d\s*[smhd]", value):
        raise ValueError(f"must be a number of seconds or a timedelta, not {value!r}")
    return value.total_seconds() if isinstance(value, timedelta) else value


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"must be a whole number, not {value}")
    return value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def _shaped(pattern: str, wanted: str) -> AfterValidator:
    def check(text: str) -> str:
        # A template is checked once it has been rendered.
        if "{{" not in text and not re.fullmatch(pattern, text):
            raise ValueError(f"must be {wanted}, not {text!r}")
        return text

    return AfterValidator(check)


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    return pattern


def _as_labels(labels: dict[str, str]) -> dict[str, str]:
    word = r"[A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?"
    rule = "up to 63 letters, digits, -, _ and ., with a letter or digit at each end"
    for key, value in labels.items():
        if key.startswith(PREFIX):
            raise ValueError(f"{key} is a name that the provider uses itself")
        if not re.fullmatch(rf"([a-z0-9]([-.a-z0-9]{{0,251}}[a-z0-9])?/)?{word}", key):
            raise ValueError(f"Kubernetes needs a label's name to be {rule}, not {key!r:.80}")
        if value and "{{" not in value and not re.fullmatch(word, value):
            raise ValueError(f"Kubernetes needs the value of {key} to be {rule}, not {value!r:.80}")
    return labels


def is_resolved_later(value: Any) -> bool:
    """Whether `value` holds a task's output or a DAG's param."""
    if type(value) in (dict, list, tuple):
        return any(map(is_resolved_later, value.values() if isinstance(value, dict) else value))
    if type(value).__module__.startswith("kubernetes."):
        return is_resolved_later(plain_data(value))
    return hasattr(value, "resolve") and not isinstance(value, os.PathLike)


def plain_data(value: Any) -> Any:
    """Options and `kubernetes` models as dicts, which Airflow can render and serialize."""
    if isinstance(value, Options):
        return {name: plain_data(getattr(value, name)) for name in sorted(value.model_fields_set)}
    if type(value).__module__.startswith("kubernetes."):
        fields = ((key, getattr(value, name)) for name, key in value.attribute_map.items())
        return {key: plain_data(item) for key, item in fields if item is not None}
    if type(value) is dict:
        return {key: plain_data(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [plain_data(item) for item in value]
    return value


Text = Annotated[str, BeforeValidator(_as_text)]
Seconds = Annotated[float, BeforeValidator(_as_seconds), Field(ge=0, allow_inf_nan=False)]
Limit = Annotated[float, BeforeValidator(_as_seconds), Field(gt=0, allow_inf_nan=False)]
Pattern = Annotated[str, AfterValidator(_compiles)]
Labels = Annotated[dict[str, Text], AfterValidator(_as_labels)]
Integer = Annotated[int, BeforeValidator(_no_bool)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_no_bool)]
Budget = Annotated[int, Field(ge=0), BeforeValidator(_no_bool)]
Names = Annotated[list[str], BeforeValidator(_as_list)]
KubeObject = Annotated[dict[str, Any], BeforeValidator(plain_data)]
ObjectName = Annotated[str, _shaped(r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?", "lower-case letters, digits, - and .")]
Cores = Annotated[Text, _shaped(r"[0-9]*\.?[0-9]+m?", 'a number of cores, such as 8 or "500m"')]
# A small bare number would mean that many bytes.
Bytes = Annotated[Text, _shaped(r"[0-9]*\.?[0-9]+([KMGTP]i|[kMGTP])|[0-9]{7,}", 'a size such as "16Gi"')]


class Options(BaseModel):
    # Inputs are hidden because they may be secrets; building is deferred to keep DAG parsing quick.
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True, defer_build=True)

    def __new__(cls, *positional: Any, **fields: Any) -> Any:
        """Given a task's output, this is a plain dict. Airflow finds the dependency there, and it is checked later."""
        given = dict(zip(cls.model_fields, positional, strict=False)) | fields if positional else fields
        if not is_resolved_later(given):
            return super().__new__(cls)
        for key in given.keys() - cls.model_fields.keys():
            raise InvalidSpec(f"{cls.__name__}: unknown field {key}; {suggestion(key, cls.model_fields)}")
        return plain_data(given)

    @model_validator(mode="before")
    @classmethod
    def _name_the_likely_field(cls, data: Any) -> Any:
        for key in data if isinstance(data, Mapping) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown field {key}; {suggestion(str(key), cls.model_fields)}")
        return data


M = TypeVar("M", bound=Options)


def validated(model: type[M], data: Mapping[str, Any]) -> M:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = (
            f"{'.'.join(map(str, problem['loc']))}: {problem['msg'].removeprefix('Value error, ')}".removeprefix(": ")
            for problem in error.errors()
        )
        raise InvalidSpec("; ".join(problems)) from None
