"""Turning a spec written as a dict into JSON."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any

from ringfeed._native import SpecError

_MAX_DEPTH = 32


def to_json(spec: Mapping[str, Any]) -> str:
    if not isinstance(spec, Mapping):
        raise SpecError(
            f"a spec is a dict, not {type(spec).__name__}; for a job file, use Loader.from_file"
        )
    return json.dumps(_plain(spec, "", 0))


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
