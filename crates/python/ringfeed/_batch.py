"""A batch: a mapping of fields, and what is known about its rows."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from typing import TYPE_CHECKING, Any

# The daemon's processes import this package too, and must not pay for NumPy.
if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Batch(MutableMapping[str, Any]):
    """One step's samples, by field name.

    An array is a view of shared memory. Its slot returns to the ring when the last view of it dies,
    and until then only this process can change it. A field of bytes is a list.
    """

    __slots__ = ("__weakref__", "_fields", "_lengths", "_rows", "epoch", "indices", "step")

    def __init__(
        self,
        fields: dict[str, Any],
        lengths: dict[str, NDArray[np.int64]],
        indices: NDArray[np.int64],
        rows: int,
        epoch: int,
        step: int,
    ) -> None:
        self._fields = fields
        self._lengths = lengths
        self._rows = rows
        self.indices = indices
        """Each real row's index in the source."""
        self.epoch = epoch
        self.step = step

    @property
    def count(self) -> int:
        """The number of real rows. Padding rows come after them."""
        return len(self.indices)

    @property
    def mask(self) -> NDArray[np.bool_]:
        """One bool for each row: false for padding."""
        import numpy as np

        return np.arange(self._rows) < self.count

    def lengths(self, field: str) -> NDArray[np.int64]:
        """Each real row's extent on its first axis, before padding."""
        import numpy as np

        if field in self._lengths:
            return self._lengths[field]
        row = self[field][0]
        if not isinstance(row, bytes) and row.ndim == 0:
            raise ValueError(f"{field!r} holds one number a sample, which has no length")
        return np.full(self.count, len(row), np.int64)

    def __getitem__(self, field: str) -> Any:
        return self._fields[field]

    def __setitem__(self, field: str, value: Any) -> None:
        self._fields[field] = value

    def __delitem__(self, field: str) -> None:
        del self._fields[field]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __copy__(self) -> Batch:
        fields = self._fields.copy()
        return Batch(fields, self._lengths, self.indices, self._rows, self.epoch, self.step)

    def __repr__(self) -> str:
        def describe(value: Any) -> str:
            if hasattr(value, "dtype"):
                return f"{value.dtype}{list(value.shape)}"
            return type(value).__name__

        fields = "".join(f", {name!r}: {describe(value)}" for name, value in self.items())
        return f"<Batch epoch={self.epoch} step={self.step} count={self.count}{fields}>"
