"""Turning a spec written as a dict, or a saved state, into JSON."""

import json
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

from ringfeed._native import SpecError

_MAX_DEPTH = 32


# What JSON cannot carry of a `python` op: its function, unless that is a name, and its arguments.
Given = tuple[Callable[..., Any] | None, dict[str, Any]]


def to_json(spec: Mapping[str, Any]) -> tuple[str, dict[int, Given]]:
    """Also returns what stays in this process of each `python` op, by its position."""
    if not isinstance(spec, Mapping):
        raise SpecError(
            f"a spec is a dict, not {type(spec).__name__}; for a job file, use Loader.from_file"
        )
    given: dict[int, Given] = {}
    if isinstance(spec.get("ops"), list | tuple):
        ops = list(spec["ops"])
        for at, op in enumerate(ops):
            if isinstance(op, Mapping) and isinstance(op.get("op"), str) and op["op"] == "python":
                ops[at], given[at] = _split(dict(op), f"ops[{at}]")
        spec = {**spec, "ops": ops}
    return json.dumps(_plain(spec, "", 0)), given


def state_to_json(state: Mapping[str, Any]) -> str:
    if not isinstance(state, Mapping):
        raise SpecError(f"a state is the dict that state_dict gave, not {type(state).__name__}")
    return json.dumps(_plain(state, "state", 0))


def _split(op: dict[str, Any], key: str) -> tuple[dict[str, Any], Given]:
    function, args = op.get("fn"), op.pop("args", None)
    if args is not None and not isinstance(args, Mapping):
        raise _refusal(f"{key}.args", f"expected a dict of keyword arguments, found {args!r}")
    args = {_text(name, f"{key}.args"): value for name, value in (args or {}).items()}
    if not callable(function):
        return op, (None, args)
    named = function if hasattr(function, "__qualname__") else type(function)
    label = f"{getattr(named, '__module__', None)}:{named.__qualname__}"
    return {**op, "fn": label}, (function, args)


def _plain(value: Any, key: str, depth: int) -> Any:
    """`value` in the types that JSON has. Paths, tuples and NumPy's values are welcome."""
    if depth > _MAX_DEPTH:
        raise _refusal(key, f"a spec may be nested at most {_MAX_DEPTH} deep")
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    elif hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()

    if isinstance(value, Mapping):
        prefix = f"{key}." if key else ""
        return {
            _text(name, key): _plain(item, f"{prefix}{name}", depth + 1)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_plain(item, f"{key}[{at}]", depth + 1) for at, item in enumerate(value)]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, str):
        return _text(value, key)
    if value is None or isinstance(value, int | float):
        return value
    raise _refusal(key, f"expected a string, a number, a list or a dict, found {value!r}")


def _text(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise _refusal(key, f"keys are strings, not {value!r}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise _refusal(key, f"{value!r} is not UTF-8; give it through a link that is") from None
    return value


def _refusal(key: str, why: str) -> SpecError:
    return SpecError(f"{repr(key)[1:-1]}: {why}" if key else why)
