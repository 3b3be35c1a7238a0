"""Carrying an exception in the user's code from a worker to the trainer."""

from __future__ import annotations

import pickle
import traceback
from typing import Any

from ringfeed._native import SampleError

# What an exception may bring along. Its traceback is cut to the last part.
_MAX_BYTES = 1 << 20


class WorkerTraceback(Exception):
    """The cause of an exception from a worker, which shows where that was raised."""


def explain(error: BaseException, text: str) -> None:
    """Adds `text` to the exception's message, or as a note if the message is not plain."""
    plain = type(error).__str__ is BaseException.__str__
    if plain and len(error.args) <= 1 and all(type(arg) is str for arg in error.args):
        error.args = ("\n".join([*error.args, text]),)
    else:
        vars(error).setdefault("__notes__", []).append(text)


def is_chance(error: BaseException) -> bool:
    """Whether the machine raised it and not the data, so that another try may go well."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    # Pillow raises an OSError with no number for a damaged file.
    return any(
        isinstance(cause, MemoryError | TimeoutError | ConnectionError)
        or (isinstance(cause, OSError) and cause.errno is not None)
        for cause in causes
    )


def pack(error: BaseException, where: str) -> bytes:
    """`where` reads on after "while"."""
    trace = "".join(traceback.format_exception(error))[-_MAX_BYTES:]
    summary = "".join(traceback.format_exception_only(error)).strip()[:_MAX_BYTES]
    kind = type(error)
    # An exception whose arguments are not those of its class does not survive a plain pickle.
    forms = [error, _Bare(kind, error.args, vars(error)), _Bare(kind, (summary,), {})]
    forms += [_Bare(base, (summary,), {}) for base in kind.__mro__[1:-3]]
    for form in forms:
        try:
            pickled = pickle.dumps(form)
            copy = pickle.loads(pickled)
            if len(pickled) <= _MAX_BYTES and (form is not error or str(copy) == str(error)):
                return pickle.dumps((pickled, summary, where, trace))
        except Exception:
            continue
    return pickle.dumps((b"", summary, where, trace))


def unpack(payload: bytes) -> BaseException:
    pickled, summary, where, trace = pickle.loads(payload)
    try:
        error: BaseException = pickle.loads(pickled)
    except Exception:
        error = SampleError(summary)
    # Raised by `next`, it would end the loop in silence.
    if isinstance(error, StopIteration):
        error = RuntimeError(summary)
    explain(error, f"It was raised in a worker, while {where}.")
    error.__cause__ = WorkerTraceback(f"while {where}\n{trace}")
    return error


class _Bare:
    """Unpickles as an exception of a class, without calling that."""

    def __init__(self, kind: type[Any], args: tuple[Any, ...], state: dict[str, Any]) -> None:
        self._parts = kind, args, state

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._parts


def _rebuild(kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> Any:
    error = kind.__new__(kind)
    BaseException.__init__(error, *args)
    vars(error).update(state)
    return error
