"""A batch: a mapping of fields, and what is known about its rows."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from typing import TYPE_CHECKING, Any

from ringfeed import _native

# The daemon's processes import this package too, and must not pay for NumPy.
if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Batch(MutableMapping[str, Any]):
    """One step's samples, by field name.

    An array is a view of shared memory. Its slot returns to the ring when the last view of it dies,
    and until then only this process can change it. A field of bytes is a list.
    """

    __slots__ = (
        "__weakref__",
        "_extents",
        "_fields",
        "_forms",
        "_rows",
        "_sources",
        "count",
        "epoch",
        "indices",
        "last_chunk",
        "step",
        "step_elements",
    )

    def __init__(
        self,
        fields: dict[str, Any],
        forms: dict[str, tuple[int, int, list[int] | None]],
        extents: dict[str, NDArray[np.int64]],
        indices: NDArray[np.int64],
        sources: NDArray[np.int64] | None,
        count: int,
        rows: int,
        epoch: int,
        step: int,
        last_chunk: bool,
        step_elements: int | None,
    ) -> None:
        self._fields = fields
        self._forms = forms
        self._extents = extents
        self._sources = sources
        self._rows = rows
        self.indices = indices
        """Each real row's index in its source. A packed batch has one for each segment."""
        self.count = count
        """The number of real rows. Padding rows come after them."""
        self.epoch = epoch
        self.step = step
        self.last_chunk = last_chunk
        """False if `batch.sizes` has cut this step into chunks, and more of them follow."""
        self.step_elements = step_elements
        """Real elements of the key field, or else samples, in this step over all ranks."""

    @property
    def sources(self) -> NDArray[np.int64]:
        """Which source of a mix each of `indices` is from; 0 for any other source."""
        return self.indices * 0 if self._sources is None else self._sources

    @property
    def mask(self) -> NDArray[np.bool_]:
        """One bool for each row: false for padding."""
        import numpy as np

        return np.arange(self._rows) < self.count

    def lengths(self, field: str) -> NDArray[np.int64]:
        """Each real row's extent on its first axis, before padding."""
        shapes = self._shapes(field)
        if shapes.shape[1] == 0:
            raise ValueError(f"{field!r} holds one number a sample, which has no length")
        return shapes[:, 0].copy()

    def token_mask(self, field: str) -> NDArray[np.bool_]:
        """An array of the field's shape: true where an element is real, and false on padding."""
        if isinstance(self[field], list):
            raise ValueError(f"{field!r} holds bytes, which are never padded")
        shape, rows = tuple(self[field].shape), self._shapes(field).tolist()
        return _native.token_mask(self._forms[field][0], shape, rows).reshape(shape)

    def _shapes(self, field: str) -> NDArray[np.int64]:
        """Each real row's shape before padding."""
        import numpy as np

        if field not in self._forms:
            raise KeyError(f"{field!r} is none of the fields of samples: {list(self._forms)}")
        _, rank, fixed = self._forms[field]
        if fixed is not None:
            return np.full((len(self.indices), rank), fixed, np.int64)
        return self._extents.get(field, self.indices[:0]).reshape(-1, rank)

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
        twin = Batch.__new__(Batch)
        for name in Batch.__slots__[1:]:
            setattr(twin, name, getattr(self, name))
        twin._fields = self._fields.copy()
        return twin

    def __repr__(self) -> str:
        def describe(value: Any) -> str:
            if hasattr(value, "dtype"):
                return f"{value.dtype}{list(value.shape)}"
            return type(value).__name__

        fields = "".join(f", {name!r}: {describe(value)}" for name, value in self.items())
        return f"<Batch epoch={self.epoch} step={self.step} count={self.count}{fields}>"
