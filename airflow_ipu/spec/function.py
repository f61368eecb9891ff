"""Packs a Python function and its arguments as a command that needs only Python 3.8."""

from __future__ import annotations
import __future__

import ast
import dis
import inspect
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from airflow_ipu.spec import in_pod
from airflow_ipu.spec.in_pod import run_function
from airflow_ipu.spec.validation import InvalidSpec

MAX_PAYLOAD_BYTES = 100_000
SOURCE_VARIABLE = "IPU_TASK_SOURCE"
ARGUMENTS_VARIABLE = "IPU_TASK_ARGUMENTS"
# The keys of Airflow's context whose values are plain data.
SENT_CONTEXT = {
    *("run_id", "params", "ds", "ds_nodash", "ts", "ts_nodash", "ts_nodash_with_tz", "logical_date"),
    *("data_interval_start", "data_interval_end", "partition_key", "partition_date"),
    *("prev_data_interval_start_success", "prev_data_interval_end_success"),
    *("prev_start_date_success", "prev_end_date_success", "task_instance_key_str", "task_reschedule_count"),
    *("expanded_ti_count", "map_index_template", "templates_dict", "test_mode", "try_number", "reason"),
}
NO_CONTEXT = (
    "Airflow's own objects do not reach the cluster. Ask for plain values, such as run_id, params or logical_date, "
    'or pass a template as an argument, such as "{{ ti.try_number }}"'
)


def check_returns(function: Callable[..., Any]) -> None:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidSpec(f"{function.__name__} is a generator, whose body would never run; return a list instead")


def check_takes_shards(function: Callable[..., Any]) -> None:
    first = next(iter(inspect.signature(function).parameters.values()), None)
    if first is None or first.kind not in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD):
        raise InvalidSpec(f"{function.__name__} must take the shards as its first parameter")
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidSpec(f"{function.__name__} must be a plain generator, and not async")


def source_of(function: Callable[..., Any]) -> str:
    """The function's lines and place, so that a traceback in the cluster points at the user's own file."""
    if hasattr(function, "__wrapped__"):
        raise InvalidSpec(
            f"{function.__name__} has another decorator, but only its own lines are sent; apply that inside it"
        )
    definition, text, first = _definition_of(function)
    if any(getattr(node, "id", getattr(node, "attr", "")) == "get_current_context" for node in ast.walk(definition)):
        raise InvalidSpec(f"{function.__name__} calls get_current_context, but {NO_CONTEXT}")
    _refuse_outside_names(function)
    postpones = bool(function.__code__.co_flags & __future__.annotations.compiler_flag)
    place = {"file": inspect.getsourcefile(function), "line": first}
    return _within_limit("source", place | {"text": text, "postpones_annotations": postpones})


def _definition_of(function: Callable[..., Any]) -> tuple[ast.AST, str, int]:
    """With its text, and the number of its first line."""
    try:
        lines, first = inspect.getsourcelines(function)
    except (OSError, TypeError):
        raise InvalidSpec(f"the source of {function!r} cannot be read; define it with def, in a file") from None
    text = "".join(lines)
    if function.__name__ == "<lambda>" or not inspect.isfunction(function):
        raise InvalidSpec("the task must be a function defined with def")
    # Dedenting would change multi-line strings, so an indented function stays indented.
    definition = ast.parse(f"if 1:\n{text}").body[0].body[0] if text[0].isspace() else ast.parse(text).body[0]  # type: ignore[attr-defined]
    return definition, text, first


def _refuse_outside_names(function: Callable[..., Any]) -> None:
    def used(code: Any) -> set[str]:
        nested = (used(constant) for constant in code.co_consts if inspect.iscode(constant))
        steps = [(step.opname, step.argval) for step in dis.get_instructions(code)]
        # A class's body loads by name, both its own attributes and globals.
        loaded = {name for op, name in steps if op in ("LOAD_GLOBAL", "LOAD_NAME")}
        return (loaded - {name for op, name in steps if op == "STORE_NAME"} - {"__annotations__"}).union(*nested)

    names = used(function.__code__) & function.__globals__.keys() | set(function.__code__.co_freevars)
    if outside := sorted(names - {function.__name__, "__name__"}):
        raise InvalidSpec(
            f"{function.__name__} uses {', '.join(outside)} from outside itself, but only its own lines are sent; "
            "import or define that inside the function, or pass it as an argument"
        )


def context_keys_of(
    function: Callable[..., Any], positional: int, named: Collection[str], context_keys: Collection[str]
) -> set[str]:
    """The keys of Airflow's context that the function asks for, and that its caller does not give."""
    parameters = list(inspect.signature(function).parameters.values())
    by_position = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    asked = {each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
    # Other **kwargs get only the keys that they are seen to read, since they are often passed on whole.
    for rest in (each.name for each in parameters if each.kind is each.VAR_KEYWORD):
        required, optional = _keys_read(_definition_of(function)[0], rest)
        asked |= required | (optional | SENT_CONTEXT if rest == "context" else optional & SENT_CONTEXT)
    asked = (asked & set(context_keys)) - {each.name for each in by_position[:positional]} - set(named)
    if left_behind := sorted(asked - SENT_CONTEXT):
        raise InvalidSpec(f"{function.__name__} asks for {', '.join(left_behind)}, but {NO_CONTEXT}")
    return asked


def _keys_read(definition: ast.AST, mapping: str) -> tuple[set[str], set[str]]:
    """Those that must be there, and those that it can do without."""
    required, optional = set(), set()
    for node in ast.walk(definition):
        match node:
            case ast.Subscript(ast.Name(name), ast.Constant(str(key)), ast.Load()) if name == mapping:
                required.add(key)
            case ast.Call(ast.Attribute(ast.Name(name), "get" | "pop"), [ast.Constant(str(key)), *_]) if (
                name == mapping
            ):
                optional.add(key)
    return required, optional


def defaults_of(function: Callable[..., Any], given: Collection[str]) -> dict[str, Any]:
    """They may name things in the DAG file, so they are worked out here. One that is `given` need not be sendable."""
    defaults = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.default is not parameter.empty:
            try:
                defaults[name] = encoded(parameter.default, f"the default of {name}")
            except InvalidSpec:
                if name not in given:
                    raise
    return defaults


def arguments_of(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    signature = inspect.signature(function)
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise InvalidSpec(f"{function.__name__}: {error}") from None
    what = f"an argument of {function.__name__}"
    call = {
        "args": encoded(list(args), what),
        "kwargs": encoded(kwargs, what),
        "defaults": defaults_of(function, given),
    }
    return _within_limit("arguments", call)


def encoded(value: Any, what: str) -> Any:
    try:
        return run_function.encode(value)
    except TypeError as error:
        raise InvalidSpec(f"{what} {str(error).removeprefix('it ')}, which cannot be sent as JSON") from None


def _within_limit(what: str, payload: dict[str, Any]) -> str:
    text = json.dumps(payload, ensure_ascii=False)
    if (size := len(text.encode(errors="replace"))) > MAX_PAYLOAD_BYTES:
        raise InvalidSpec(
            f"the function's {what} take {size:,} bytes, past the limit of {MAX_PAYLOAD_BYTES:,}; use storage"
        )
    return text


def command() -> list[str]:
    return in_pod.python_command("run_function.py")
