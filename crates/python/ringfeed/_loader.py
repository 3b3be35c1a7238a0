"""The loader: one rank's batches, epoch after epoch."""

from __future__ import annotations

import json
import logging
import threading
from collections.abc import Iterator, Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from ringfeed import _framework, _lightning, _native, _ranks, _spec
from ringfeed._arguments import given_rank, whole
from ringfeed._batch import Batch, assemble

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_log = logging.getLogger("ringfeed")


class Loader:
    """Batches from the daemon. Each loop over it is one epoch, and starts the next.

    Args:
        spec: The stream's spec. Relative paths start at the working directory.
        rank, world_size: Both or neither. By default they are those of an initialised
            `torch.distributed`, else `RANK` and `WORLD_SIZE`, else Slurm's, else 0 and 1.
        group: A torch process group to take the rank and the world size from instead.
        job: Names the job, whose ranks share one listing of the data. By default a job is the
            children of one process, or one Slurm step.
        socket: The daemon's socket. By default `RINGFEED_SOCKET`, else the user's own.
        timeout: Seconds to wait for the daemon to appear, at the start and after it has died.
            It does not limit a slow batch.
        framework: The kind of array that batches hold.
        device: Where batches are delivered, such as "cuda:1", for torch and JAX.
    """

    def __init__(
        self,
        spec: Mapping[str, Any] | _native.Spec,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        group: ProcessGroup | None = None,
        job: str | None = None,
        socket: str | PathLike[str] | None = None,
        timeout: float = 60.0,
        framework: Literal["numpy", "torch", "jax"] = "numpy",
        device: _framework.Device | None = None,
    ) -> None:
        self._form = _framework.choose(framework, device)
        if timeout is None or not timeout >= 0:
            raise _native.SpecError(f"timeout must be 0 or more seconds, or inf, not {timeout!r}")
        if not isinstance(spec, _native.Spec):
            spec = _native.Spec.from_json(*_spec.to_json(spec))
        given = _given_rank(rank, world_size, group)
        from_torch = None if given else _ranks.of_world()
        self._stream = _native.Stream(spec, given or from_torch, job, socket, timeout, self._form)
        if not given:
            rank, world_size, origin = self._stream.rank()
            origin = "torch.distributed" if from_torch else origin
            _log.info("rank %d of %d, from %s", rank, world_size, origin)

    @classmethod
    def from_file(
        cls, path: str | PathLike[str], stream: str | None = None, **options: Any
    ) -> Loader:
        """A loader for `[streams.NAME]` of a TOML job file, or for its only stream."""
        return cls(_native.Spec.from_file(path, stream), **options)

    @classmethod
    def attach(cls, stream: str, **options: Any) -> Loader:
        """A loader for a stream in the daemon's own config file."""
        return cls(_native.Spec.named(stream), **options)

    def __iter__(self) -> Iterator[Batch]:
        return self._form.deliver(_Epoch(self._stream))

    def __len__(self) -> int:
        """The batches of this epoch on this rank. With `batch.sizes`, each chunk counts."""
        return _known(self._stream.count(self.epoch)[1])

    def __bool__(self) -> bool:
        return True

    def steps(self, epoch: int) -> int:
        """How many steps this rank takes in `epoch`."""
        return _known(self._stream.count(whole("epoch", epoch, 64))[0])

    @property
    def epoch(self) -> int:
        """The epoch of the loop under way, or else the one that the next loop starts."""
        return self._stream.epoch()

    def set_epoch(self, epoch: int) -> None:
        """Makes the next loop start `epoch` from its beginning, or from a state just loaded."""
        self._stream.set_epoch(whole("epoch", epoch, 64))

    def state_dict(self) -> dict[str, Any]:
        """The position after the latest batch, as plain JSON. Every rank has the same."""
        state: dict[str, Any] = json.loads(self._stream.state(_lightning.reads_ahead(self)))
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Makes the next loop go on from there, at any world size.

        With `strict`, a state from another spec or other data is a `SpecError`.
        """
        self._stream.load_state(_spec.state_to_json(state_dict), strict)

    @property
    def sampler(self) -> _lightning.Listener:
        """For Lightning, which tells it each epoch."""
        return _lightning.Listener(self._stream.follow_epoch)

    @property
    def classes(self) -> list[str]:
        """The names that the labels stand for; empty if the source has no classes."""
        return self._stream.classes()

    def stats(self) -> dict[str, Any]:
        """What the loops have met so far.

        `delivered`, `dropped` and `failed` count samples, and `dropped_by` gives the reasons.
        `failed_keys` names the bad samples. `padding_share` is the part of the key field, or of all
        arrays, that was padding. `copied_batches` counts the batches that left shared memory
        because held ones had most of the ring. `wait_seconds` is the time spent waiting for
        batches.
        """
        return self._stream.stats()

    def close(self) -> None:
        """Detaches from the daemon. Batches that are still held stay valid."""
        self._stream.close()
        self._form.close()

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Loader cannot be pickled or copied; make one in each process")


class _Epoch(Iterator[Batch]):
    """One loop. It starts at its first `next`, since frameworks call `iter` without looping.

    It is no generator, so that it can go on after a batch that failed.
    """

    def __init__(self, stream: _native.Stream) -> None:
        self._stream = stream
        self._loop: _native.Loop | None = None
        self._starting = threading.Lock()

    def __next__(self) -> Batch:
        if self._loop is None:
            with self._starting:
                self._loop = self._loop or self._stream.start()
        parts = self._stream.next(self._loop)
        if parts is None:
            raise StopIteration
        return assemble(parts)

    def peek(self) -> Batch | None:
        """The batch that `next` will return, if it has come. The loop does not move."""
        parts = self._stream.peek(self._loop) if self._loop else None
        return None if parts is None else assemble(parts)


def _known(count: int | None) -> int:
    if count is None:
        raise TypeError("only loading can tell how many batches this stream has")
    return count


def _given_rank(rank: int | None, world_size: int | None, group: object) -> tuple[int, int] | None:
    if group is None:
        return given_rank(rank, world_size)
    if rank is not None or world_size is not None:
        raise _native.SpecError("give group, or rank and world_size, but not both")
    return _ranks.of_group(group)
