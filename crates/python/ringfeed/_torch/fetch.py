"""Loading one batch from the user's dataset, as torch does."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Iterator
from typing import Any

from torch.utils.data import Subset, default_collate

from ringfeed import _native
from ringfeed._seeding import seed_all
from ringfeed._torch import collate
from ringfeed._torch.in_place import Form
from ringfeed._torch.job import Job, Request
from ringfeed._torch.sampling import Whole
from ringfeed._torch.stream import Stream

_brief = reprlib.Repr()
_brief.maxlist, _brief.maxstring, _brief.maxother = 32, 200, 200


def doing(job: Job, indices: list[Any], at: int | None) -> str:
    """What a fetcher was doing when its progress was `at`. It reads on after "while"."""
    if job.is_iterable:
        return "making a batch" if at is None else f"loading item {at} of the iterable dataset"
    if at is not None and at < len(indices):
        return f"loading the sample at index {_brief.repr(list(indices)[at])}"
    return f"making the batch of indices {_brief.repr(indices)}"


class Fetcher:
    """It keeps `progress[0]` at the sample that it is on, or at -1 while it is on none."""

    def __init__(self, job: Job, memory: collate.Memory, progress: Any, stream: Stream) -> None:
        self._job = job
        self._memory = memory
        self._progress = progress
        self._collates = job.is_batched and job.collate_fn is default_collate
        self._fills = self._collates and _has_get_into(job.dataset)
        self._form: Form | None = None
        self._stream = stream

    def doing(self, request: Request) -> str:
        at = self._progress[0]
        return doing(self._job, request.indices, at if at >= 0 else None)

    def fetch(self, request: Request) -> tuple[Any, int]:
        """The batch, and how many samples it has."""
        job = self._job
        self._progress[0] = -1
        if job.is_iterable:
            samples = self._stream.take(request)
        elif self._fills and len(request.indices) and (form := self._find_form(request)):
            return self._fill(form, request), len(request.indices)
        elif job.is_batched and _has_getitems(job.dataset):
            # The samples come in one call, so the first one's seed must do for all.
            next(self._each(request), None)
            self._progress[0] = -1
            indices = request.indices
            samples = job.dataset.__getitems__(indices[0] if type(indices) is Whole else indices)
        elif job.seed is None:
            dataset, progress = job.dataset, self._progress
            samples = [dataset[index] for progress[0], index in enumerate(request.indices)]
        else:
            samples = [job.dataset[index] for index in self._each(request)]
        self._progress[0] = -1
        if not job.is_batched:
            return job.collate_fn(samples[0]), 1
        count = len(samples if job.is_iterable else request.indices)
        if self._collates:
            return collate.into(self._memory, samples, request.indices), count
        return job.collate_fn(samples), count

    def _each(self, request: Request) -> Iterator[Any]:
        """The indices, each with the generators seeded for it if the loader has a seed."""
        seed = self._job.seed
        for row, index in enumerate(request.indices):
            self._progress[0] = row
            if seed is not None:
                seed_all(_native.key((seed, request.epoch, _number(index), request.position + row)))
            yield index

    def _find_form(self, request: Request) -> Form | None:
        if self._form is None:
            self._form = Form.of(self._job.dataset[next(self._each(request))])
            self._fills = self._form is not None
        return self._form

    def _fill(self, form: Form, request: Request) -> Any:
        batch, rows = form.allocate(self._memory, len(request.indices))
        for index, out in zip(self._each(request), rows, strict=True):
            self._job.dataset.get_into(index, out)
        self._progress[0] = -1
        return batch


def _has_get_into(dataset: Any) -> bool:
    """Not if a subclass has replaced the `__getitem__` that it stands in for."""
    for names in (getattr(dataset, "__dict__", {}), *map(vars, type(dataset).__mro__)):
        if "get_into" in names or "__getitem__" in names:
            return "get_into" in names
    return False


def _has_getitems(dataset: Any) -> bool:
    # A Subset's only passes the call on, and without it an error could not name its sample.
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def _number(index: Any) -> int:
    try:
        return operator.index(index) % 2**64
    except TypeError:
        # Its position in the epoch tells it from the others.
        return 0
