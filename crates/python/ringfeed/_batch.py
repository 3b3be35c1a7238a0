"""A batch: a mapping of fields, and what is known about its rows."""

from __future__ import annotations

import threading
import weakref
from collections.abc import ItemsView, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

from ringfeed import _native

# The daemon's processes import this package too, and must not pay for NumPy.
if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from ringfeed._framework import Arrays, Device

_blank = object.__new__
_listed = threading.local()
"""`batch` is a weak reference to the batch whose items this thread asked for last."""


class Batch(MutableMapping[str, Any]):
    """One step's samples, by field name.

    An array is a view of shared memory. Its slot returns to the ring when the last view of it dies,
    and until then only this process can change it. A field of bytes, text or nested values is a
    list. Masks, indices, sources and lengths are arrays of the fields' framework, on their device.
    """

    __slots__ = (
        "__weakref__",
        "_arrays",
        "_extents",
        "_fields",
        "_forms",
        "_indices",
        "_nested",
        "_rows",
        "_sources",
        "count",
        "epoch",
        "last_chunk",
        "step",
        "step_elements",
    )

    count: int
    """The number of real rows. Padding rows come after them."""
    epoch: int
    step: int
    last_chunk: bool
    """False if `batch.sizes` has cut this step into chunks, and more of them follow."""
    step_elements: int | None
    """Real elements of the key field, or else samples, in this step over all ranks. With
    `batch.length_field`, the sum of that field, rounded up."""

    # What is known about the rows stays in NumPy until it is asked for.
    _arrays: Arrays
    _extents: dict[str, NDArray[np.int64]] | None
    _fields: dict[str, Any]
    _forms: dict[str, tuple[int, int, list[int] | None]]
    _indices: NDArray[np.int64]
    _nested: tuple[list[Any], ...]
    """The lists that the loader made for nested fields."""
    _rows: int
    _sources: NDArray[np.int64] | None

    def __new__(cls, fields: Mapping[str, Any] | None = None) -> Any:
        """For frameworks, which convert a mapping by `type(batch)({... in batch.items()})`.

        That passes on nothing but the fields. If they have the names and shapes of the batch that
        was just listed, the result is that batch with new values; otherwise it is a plain dict.
        """
        if fields is None:
            return _blank(cls)
        if isinstance(fields, Batch):
            return fields.__copy__()
        fields = dict(fields)
        listed = vars(_listed).pop("batch", None)
        origin = listed and listed()
        if origin is None or _outline(origin._fields) != _outline(fields):
            return fields
        return origin._with(fields, origin._arrays)

    @property
    def indices(self) -> Any:
        """Each real row's index in its source. A packed batch has one for each segment."""
        return self._arrays.adopt("indices", self._indices)

    @indices.setter
    def indices(self, indices: Any) -> None:
        self._indices = indices

    @property
    def sources(self) -> Any:
        """Which source of a mix each of `indices` is from; 0 for any other source."""
        sources = self._indices * 0 if self._sources is None else self._sources
        return self._arrays.adopt("sources", sources)

    @property
    def mask(self) -> Any:
        """One bool for each row: false for padding."""
        import numpy as np

        return self._arrays.adopt("mask", np.arange(self._rows) < self.count)

    def lengths(self, field: str) -> Any:
        """Each real row's extent on its first axis, before padding."""
        shapes = self._shapes(field)
        if shapes.shape[1] == 0:
            raise ValueError(f"{field!r} holds one number a sample, which has no length")
        return self._arrays.adopt("lengths", shapes[:, 0].copy())

    def token_mask(self, field: str) -> Any:
        """An array of the field's shape: true where an element is real, and false on padding."""
        if isinstance(self[field], list):
            raise ValueError(f"{field!r} is a list, which is never padded")
        shape, rows = tuple(self[field].shape), self._shapes(field).tolist()
        mask = _native.token_mask(self._forms[field][0], shape, rows).reshape(shape)
        return self._arrays.adopt("token_mask", mask)

    def to(self, device: Device, non_blocking: bool = False) -> Batch:
        """This batch on a device of its framework. NumPy arrays become torch's, or JAX's.

        With `non_blocking`, a copy to a GPU may still be running, and holds the slot until it ends.
        """
        moved, arrays = self._arrays.move(self._movable(), device, non_blocking)
        return self._with(self._fields | moved, arrays)

    def _movable(self) -> dict[str, Any]:
        """The fields that may hold arrays. To search nested values for one would take long."""
        return {
            name: value
            for name, value in self._fields.items()
            if not any(value is own for own in self._nested)
        }

    def _with(self, fields: dict[str, Any], arrays: Arrays) -> Batch:
        """The same rows, with other values."""
        rows = self._forms, self._extents, self._indices, self._sources, self.count, self._rows
        step = self.epoch, self.step, self.last_chunk, self.step_elements
        return assemble((fields, self._nested, rows, step, arrays))

    def _shapes(self, field: str) -> NDArray[np.int64]:
        """Each real row's shape before padding."""
        import numpy as np

        if field not in self._forms:
            raise KeyError(f"{field!r} is none of the fields of samples: {list(self._forms)}")
        _, rank, fixed = self._forms[field]
        if fixed is not None:
            return np.full((len(self._indices), rank), fixed, np.int64)
        return (self._extents or {}).get(field, self._indices[:0]).reshape(-1, rank)

    def items(self) -> ItemsView[str, Any]:
        _listed.batch = weakref.ref(self)
        return self._fields.items()

    def __getitem__(self, field: str) -> Any:
        return self._fields[field]

    def __setitem__(self, field: str, value: Any) -> None:
        self._fields[field] = value

    def __delitem__(self, field: str) -> None:
        del self._fields[field]

    def __iter__(self) -> Iterator[str]:
        # A mapping that is built from the keys may be another batch's.
        _listed.batch = None
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __copy__(self) -> Batch:
        return self._with(self._fields.copy(), self._arrays)

    def __repr__(self) -> str:
        def describe(value: Any) -> str:
            if hasattr(value, "dtype"):
                return f"{value.dtype}{list(value.shape)}"
            return type(value).__name__

        fields = "".join(f", {name!r}: {describe(value)}" for name, value in self._fields.items())
        return f"<Batch epoch={self.epoch} step={self.step} count={self.count}{fields}>"


def _outline(fields: dict[str, Any]) -> list[tuple[str, tuple[int, ...]]]:
    return [(name, tuple(getattr(value, "shape", ()))) for name, value in fields.items()]


def assemble(parts: tuple[Any, ...]) -> Batch:
    """A batch of the parts that the extension module returns."""
    batch = _blank(Batch)
    batch._fields, batch._nested, rows, step, batch._arrays = parts
    batch._forms, batch._extents, batch._indices, batch._sources, batch.count, batch._rows = rows
    batch.epoch, batch.step, batch.last_chunk, batch.step_elements = step
    return batch
