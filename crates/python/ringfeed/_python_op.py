"""The `python` op: the user's functions, and the workers that run a pipeline with them."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import pickle
import pkgutil
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from ringfeed import _native
from ringfeed._crew import Crew
from ringfeed._spec import Given


class Function:
    """One op's function with its arguments. The extension reads the attributes."""

    def __init__(self, name: str, function: Callable[..., Any] | None, args: dict[str, Any]):
        self.problem: str | None = None
        """Why it cannot be called. A worker reports that, so that it gets a job file's line."""
        if function is None:
            try:
                function = pkgutil.resolve_name(name)
            except Exception as error:
                self.problem = f'cannot import "{name}" in the trainer: {error!r}'
                return
        if not callable(function):
            self.problem = f'"{name}" is of type {type(function).__name__}, which cannot be called'
            return
        self._function, self._args = function, args
        self.call = functools.partial(function, **args) if args else function

    def fingerprint(self) -> str:
        """A digest for the length index's name. Lambdas share a name, so it covers code too."""
        digest = _Digest()
        digest.add(self._function)
        _Pickler(digest).dump(self._args)
        return digest.text()


def crew(
    given: Mapping[int, Given] | None, workers: int, ops: list[tuple[int, str, str | None]]
) -> Crew:
    functions = {
        at: Function(name, *(given[at] if given else (None, json.loads(args or "{}"))))
        for at, name, args in ops
    }

    def work(_seat: int, socket: int, progress: memoryview) -> None:
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
        _native.run_ops(socket, functions, progress)

    return Crew(workers, work)


def plain(value: Any) -> Any:
    """`value` as the extension takes it: a contiguous array in the machine's byte order, or exactly
    a number, a list of them, bytes or a str. Anything else comes back as it is, to be refused."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        if value.dtype == torch.bfloat16:
            return plain(value.detach().resolve_neg().view(torch.int16)).view(ml_dtypes.bfloat16)
        value = value.numpy(force=True)
    if isinstance(value, list | tuple | range):
        return _plain_list([plain(item) for item in value])
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if hasattr(value, "__array_interface__") or hasattr(value, "__array__"):
        if hasattr(value, "filled") and np.ma.is_masked(value):
            raise TypeError("a masked array would lose its mask; call its method filled")
        array = np.asarray(value)
        native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        return np.asarray(array, native, order="C")
    return next((kind(value) for kind in (bool, int, float) if isinstance(value, kind)), value)


def _plain_list(items: list[Any]) -> Any:
    # NumPy would find a common dtype for unlike arrays, which may not hold their values.
    forms = {(item.dtype, item.shape) if isinstance(item, np.ndarray) else None for item in items}
    if len(forms) == 1 and None not in forms:
        return np.stack(items)
    return [item.tolist() if isinstance(item, np.ndarray) else item for item in items]


def nested(value: Any, is_expected: bool) -> str | None:
    """`value` as JSON, if no other kind of field can hold it, or if it `is_expected` to be nested
    and is neither an array nor bytes."""
    if isinstance(value, Mapping | list | tuple):
        return _encode(value) if is_expected or _has_more_than_numbers(value) else None
    return _encode(value) if is_expected and isinstance(value, str | int | float | None) else None


def _has_more_than_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(_has_more_than_numbers(item) for item in value)
    return isinstance(value, Mapping | str | None)


def _for_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"JSON cannot hold the {type(value).__name__} in it")


# Its escapes carry a lone surrogate too, which JSON can hold and UTF-8 cannot.
_encode = json.JSONEncoder(separators=(",", ":"), default=_for_json).encode


class _Digest:
    """A file that keeps only a hash of what is written to it."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self.functions: list[types.FunctionType] = []
        """Those met so far, since a closure may hold itself."""

    def write(self, data: Any) -> None:
        self._hash.update(data)

    def add(self, value: Any) -> None:
        """Covers as much of `value` as pickles. `version` answers for the rest."""
        self.write(f"{type(value).__module__}:{type(value).__qualname__}".encode())
        if isinstance(value, types.MethodType):
            self.add(value.__func__)
        elif isinstance(value, functools.partial):
            self.add(value.func)
        with contextlib.suppress(Exception):
            _Pickler(self).dump(value)

    def text(self) -> str:
        return self._hash.hexdigest()


class _Pickler(pickle.Pickler):
    """Pickles for a digest, never to be loaded: a function by its content, not its name alone."""

    def __init__(self, digest: _Digest) -> None:
        super().__init__(digest, protocol=5)
        self._digest = digest

    def persistent_id(self, value: Any) -> Any:
        """A stand-in for what would pickle differently in each process."""
        if type(value) in (set, frozenset) and all(type(item) in (str, bytes) for item in value):
            return "set", sorted(map(repr, value))
        torch = sys.modules.get("torch")
        return ("tensor", plain(value)) if torch and isinstance(value, torch.Tensor) else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            return tuple, ((value.co_code, value.co_names, value.co_consts),)
        if not isinstance(value, types.FunctionType):
            return NotImplemented
        if value not in self._digest.functions:
            self._digest.functions.append(value)
            for part in (value.__code__, value.__defaults__, value.__kwdefaults__):
                self._digest.add(part)
            for cell in value.__closure__ or ():
                # A variable that was never assigned has no contents.
                with contextlib.suppress(ValueError):
                    self._digest.add(cell.cell_contents)
        return tuple, ((value.__module__, value.__qualname__, self._digest.functions.index(value)),)
