"""A drop-in's worker process."""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import worker as torch_worker

from ringfeed import _native, _raised
from ringfeed._torch import collate, parcel
from ringfeed._torch.fetch import Fetcher
from ringfeed._torch.job import Job, Request
from ringfeed._torch.stream import Exhausted, Stray, Stream

# An answer is one of these, its content, and for an iterable dataset its place.
BATCH, RAISED, EXHAUSTED, STRAY = range(4)


@dataclass(frozen=True)
class Worker:
    job: Job
    count: int
    base_seed: int
    init_fn: Callable[[int], None] | None

    def __call__(self, seat: int, socket: int, progress: memoryview) -> None:
        link = _native.Seat.take(socket)
        if link is None:
            return
        failure = None
        try:
            self._set_up(seat)
        except Exception as error:
            failure = RAISED, _raised.pack(error, f"starting worker {seat}"), None
        stream = Stream(self.job, progress, link.keep_alive)
        fetcher = Fetcher(self.job, link, progress, stream)
        while (payload := link.request()) is not None:
            if failure:
                link.answer(*parcel.pack(failure), 0)
            else:
                link.answer(*_answer(fetcher, stream, payload))

    def _set_up(self, seat: int) -> None:
        """Makes the process look to the user's code like one of torch's workers."""
        torch.set_num_threads(1)
        seed = self.base_seed + seat
        random.seed(seed)
        torch.manual_seed(seed)
        np.random.seed(torch_worker._generate_state(self.base_seed, seat))  # type: ignore[no-untyped-call]
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=seat, num_workers=self.count, seed=seed, dataset=self.job.dataset
        )
        collate.keep_out_of_dev_shm()
        if self.init_fn:
            self.init_fn(seat)


def _answer(fetcher: Fetcher, stream: Stream, payload: bytes) -> tuple[bytes, list[Any], int]:
    request = None
    try:
        request = Request(*pickle.loads(payload))
        try:
            batch, count = fetcher.fetch(request)
        except Exhausted:
            return *parcel.pack((EXHAUSTED, None, stream.ending())), 0
        return *parcel.pack((BATCH, batch, stream.place())), count
    except Stray:
        return *parcel.pack((STRAY, None, None)), 0
    except Exception as error:
        where = fetcher.doing(request) if request else "unpickling a batch's indices"
        return *parcel.pack((RAISED, _raised.pack(error, where), None)), 0
