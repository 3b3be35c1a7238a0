"""Drawing items before they are due."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Ahead(Generic[T]):
    """Items that were drawn early. An exception waits for its turn as an item does."""

    def __init__(self) -> None:
        self._queue: deque[T | Exception] = deque()

    def __bool__(self) -> bool:
        return bool(self._queue)

    def draw(self, take: Callable[[], T]) -> None:
        """Keeps what `take` returns or raises, unless that is `StopIteration`."""
        try:
            self._queue.append(take())
        except StopIteration:
            pass
        except Exception as error:
            self._queue.append(error)

    def pop(self) -> T:
        # In a variable, an exception would form a cycle with its traceback and keep the loop alive.
        if isinstance(self._queue[0], Exception):
            raise self._queue.popleft()  # type: ignore[misc]
        return self._queue.popleft()  # type: ignore[return-value]

    def clear(self) -> None:
        self._queue.clear()
