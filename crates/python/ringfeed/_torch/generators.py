"""Random generators by name, and their states as text for a saved state."""

from __future__ import annotations

import base64
import contextlib
import json
import random
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

GLOBAL = ("python", "numpy", "torch")

States = dict[str, bytes]


class Generators:
    """The global ones, and torch generators of the user's `own`."""

    def __init__(self, **own: Any) -> None:
        distinct = {id(each): name for name, each in own.items() if type(each) is torch.Generator}
        self.own = tuple(distinct.values())
        self._torchs = {name: own[name] for name in self.own}

    def get(self, names: Iterable[str]) -> States:
        return {name: self._get(name) for name in names}

    def _get(self, name: str) -> bytes:
        if name == "python":
            return json.dumps(random.getstate()).encode()
        if name == "numpy":
            return json.dumps(np.random.get_state(legacy=False), default=np.ndarray.tolist).encode()
        return self._torchs.get(name, torch.default_generator).get_state().numpy().tobytes()  # type: ignore[no-any-return]

    def set(self, states: States) -> None:
        for name, state in states.items():
            if name == "python":
                version, words, spare = json.loads(state)
                random.setstate((version, tuple(words), spare))
            elif name == "numpy":
                np.random.set_state(json.loads(state))
            elif name == "torch" or name in self.own:
                tensor = torch.frombuffer(bytearray(state), dtype=torch.uint8)
                self._torchs.get(name, torch.default_generator).set_state(tensor)

    def unchanged(self, before: States) -> list[str]:
        return [name for name, state in before.items() if self._get(name) == state]

    @contextlib.contextmanager
    def watch(self, names: Iterable[str]) -> Iterator[States]:
        """Afterwards its value has the earlier states of those that were drawn from."""
        before = self.get(names)
        yield before
        for name in self.unchanged(before):
            del before[name]


def to_text(states: States) -> dict[str, str]:
    return {name: base64.b64encode(zlib.compress(state)).decode() for name, state in states.items()}


def from_text(texts: dict[str, str]) -> States:
    return {name: zlib.decompress(base64.b64decode(text)) for name, text in texts.items()}
