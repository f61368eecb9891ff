"""The configuration objects that users pass to operators."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

RESTART_TYPES = ("Always", "OnFailure", "Never", "ExitCode")


class InvalidSpec(ValueError):
    """What the user asked for can never run. The message names the field and the fix."""


def spelt_as(value: Any, words: Iterable[str]) -> Any:
    """The one of `words` that `value` spells in another case, or else `value`."""
    plain = re.sub(r"[-_ ]", "", value).lower() if isinstance(value, str) else None
    return next((word for word in words if word.lower() == plain), value)


def suggestion(word: str, known: Iterable[str]) -> str:
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f"did you mean {by_lower[close[0]]}?" if close else f"the fields are {', '.join(sorted(by_lower.values()))}"


def _as_text(value: Any) -> Any:
    if isinstance(value, dict | list):
        return json.dumps(value, default=str)
    return value if value is None or isinstance(value, str | bytes) else str(value)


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
Count = Annotated[int, Field(ge=1), BeforeValidator(_no_bool)]
Budget = Annotated[int, Field(ge=0), BeforeValidator(_no_bool)]
Names = Annotated[list[str], BeforeValidator(_as_list)]
KubeObject = Annotated[dict[str, Any], BeforeValidator(plain_data)]
ObjectName = Annotated[str, _shaped(r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?", "lower-case letters, digits, - and .")]
Cores = Annotated[Text, _shaped(r"[0-9]*\.?[0-9]+m?", 'a number of cores, such as 8 or "500m"')]
# A small bare number would mean that many bytes.
Bytes = Annotated[Text, _shaped(r"[0-9]*\.?[0-9]+([KMGTP]i|[kMGTP])|[0-9]{7,}", 'a size such as "16Gi"')]
Keep = Literal["never", "on_failure", "always"]
Action = Literal["restart", "retry", "fail"]


class Options(BaseModel):
    # Inputs are hidden because they may be secrets; building is deferred to keep DAG parsing quick.
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True, defer_build=True)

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


class RestartPolicy(Options):
    """The IPUJob's `spec.restartPolicy`. With `ExitCode`, the listed codes restart."""

    type: Literal["Always", "OnFailure", "Never", "ExitCode"] = "OnFailure"
    back_off_limit: Budget = 3
    exit_codes: str | None = None

    @field_validator("type", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return spelt_as(value, RESTART_TYPES)

    @field_validator("exit_codes", mode="before")
    @classmethod
    def _as_ranges(cls, value: Any) -> str | None:
        if value is None:
            return None
        text = ",".join(map(str, value)) if isinstance(value, list | tuple | set | range) else str(value)
        text = re.sub(r"\s*([,-])\s*", r"\1", text.strip())
        if not re.fullmatch(r"[0-9]+(-[0-9]+)?(,[0-9]+(-[0-9]+)?)*", text):
            raise ValueError('must be numbers and ranges, such as [1, 137] or "1,128-255"')
        if any(not codes for codes in _ranges(text)):
            raise ValueError("a range must run upwards, such as 128-255")
        return text

    @model_validator(mode="after")
    def _codes_go_with_their_type(self) -> Self:
        if (self.type == "ExitCode") != (self.exit_codes is not None):
            raise ValueError('exit_codes and type="ExitCode" go together; give both or neither')
        return self

    @property
    def limit(self) -> int:
        return 0 if self.type == "Never" else self.back_off_limit

    def covers(self, exit_code: int | None) -> bool:
        if self.type == "ExitCode":
            return exit_code is not None and any(exit_code in codes for codes in _ranges(self.exit_codes or "0"))
        return self.type != "Never"

    def as_spec(self) -> dict[str, Any]:
        codes = {"exitCodes": self.exit_codes} if self.exit_codes else {}
        return {"type": self.type, "backOffLimit": self.back_off_limit, **codes}


def _ranges(text: str) -> list[range]:
    return [range(int(part.split("-")[0]), int(part.split("-")[-1]) + 1) for part in text.split(",")]


class Timeouts(Options):
    """How long each stage may take, in seconds or as a `timedelta`. `None` waits for ever."""

    controller: Seconds | None = 120
    partition: Seconds | None = 24 * 3600
    pod_start: Seconds | None = 1800
    pod_error: Seconds | None = 120
    ready: Seconds | None = 3600
    deletion: Seconds | None = 300
    restart_grace: Seconds = 60
    back_off: Seconds = 5

    @classmethod
    def none(cls) -> Self:
        """For an onlooker, who has no business giving up on another's job."""
        return cls(controller=None, partition=None, pod_start=None, pod_error=None, ready=None)


class FailureRule(Options):
    """Matches a failed pod on every condition given, and says what happens next."""

    action: Action
    exit_codes: Annotated[list[int], BeforeValidator(_as_list)] = []
    reasons: Names = []
    log_pattern: str | None = None
    advice: str = ""

    @field_validator("log_pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"is not a regular expression: {error}") from None
        return pattern


class Storage(Options):
    """A PersistentVolumeClaim for checkpoints, logs, profiles and Poplar's executable cache."""

    claim: ObjectName
    mount_path: str = Field("/mnt/ipu", pattern=r"^/\S+$")
    cache: bool = True


class PopRun(Options):
    """poprun's arithmetic. What is left out follows from the job's `ipus` and `workers`."""

    replicas: Count | None = None
    ipus_per_replica: Count | None = None
    instances: Count | None = None
    interface: str | None = None
    forward_env: Names = []
    args: list[Text] = []


class Host(Options):
    """What a worker needs from the machine that it runs on."""

    cpu: Cores | None = None
    memory: Bytes | None = None
    shared_memory: bool | Bytes = True
    host_ipc: bool = True
    ipc_lock: bool = True


class Placement(Options):
    """Where a job's pods may run, and as whom."""

    node_selector: dict[str, Text] = {}
    tolerations: list[KubeObject] = []
    priority_class: str | None = None
    service_account: str | None = None
    pull_secrets: Names = []


class Mount(Options):
    """A Secret, ConfigMap or claim: as files at `path`, as `env` (variable to key), or else every key as a variable."""

    secret: ObjectName | None = None
    config_map: ObjectName | None = None
    claim: ObjectName | None = None
    path: str | None = None
    env: dict[str, str] = {}

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(source is not None for source in (self.secret, self.config_map, self.claim)) != 1:
            raise ValueError("give exactly one of secret, config_map and claim")
        if self.claim and (self.env or not self.path):
            raise ValueError("a claim needs a path, and cannot be read as env")
        return self


ACCELERATORS = {
    "nvidia": "nvidia.com/gpu",
    "amd": "amd.com/gpu",
    "tpu": "google.com/tpu",
    "c600": "c600.graphcore.ai/ipu",
}


class Fallback(Options):
    """What to try once the choice before has waited `after` seconds. Other fields replace the operator's."""

    after: Seconds = 600
    kubernetes_conn_id: str | None = None
    namespace: str | None = None
    accelerator: str | None = None
    count: Count = 1
    ipus: Count | None = None
    workers: Count | None = None
    poprun: PopRun | None = None
    image: str | None = None
    command: Any = None
    env: dict[str, Text] = {}
    storage: Storage | None = None
    placement: Placement | None = None
    pod_template: KubeObject | None = None

    @field_validator("accelerator")
    @classmethod
    def _as_resource(cls, name: str | None) -> str | None:
        if name is not None and "/" not in name and name.lower() not in ACCELERATORS:
            raise ValueError(f"must be {', '.join(ACCELERATORS)}, or a resource name such as nvidia.com/mig-1g.5gb")
        return name and ACCELERATORS.get(name.lower(), name)

    @model_validator(mode="after")
    def _one_kind_of_device(self) -> Self:
        if self.accelerator and (self.ipus or self.workers or self.poprun):
            raise ValueError("an accelerator runs as one plain pod: give count, not ipus, workers or poprun")
        if self.accelerator and not self.image:
            raise ValueError("an accelerator needs its own image")
        if not self.accelerator and self.count != 1:
            raise ValueError("count goes with accelerator; for IPUs, give ipus")
        return self


class RunOptions(Options):
    """The arguments that every job-running operator shares."""

    restart_policy: RestartPolicy | None = None
    infra_restarts: Budget = 3
    failure_rules: list[FailureRule] = []
    timeouts: Timeouts = Field(default_factory=Timeouts)
    keep: Keep = "never"
    wait: bool = True
    get_logs: bool = True

    @field_validator("restart_policy", mode="before")
    @classmethod
    def _type_alone(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value
