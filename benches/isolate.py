"""Calls a function in a fresh Python process, with an index cache of the caller's choice."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


def call(function: Callable[..., T], *arguments: Any, cache: Path | None = None) -> T:
    """The cache is empty unless one is given. The process's output is shown only if it fails."""
    with tempfile.TemporaryDirectory(prefix="ringfeed-bench-") as folder:
        mailbox, log = Path(folder) / "mailbox", Path(folder) / "log"
        mailbox.write_bytes(pickle.dumps((function, arguments)))
        command = [sys.executable, "-m", __name__, mailbox, cache or folder]
        # A file, because a pipe would stay open for as long as any stray worker lived.
        with log.open("wb") as output:
            code = subprocess.call(command, stdout=output, stderr=output)
        if code != 0:
            name = f"{function.__module__}.{function.__name__}"
            raise SystemExit(f"{log.read_text(errors='replace')}\n{name} ended with code {code}")
        return pickle.loads(mailbox.read_bytes())


def _answer(mailbox: Path, cache: str) -> None:
    # The data's folder is fixed on import, so it stays in the user's own cache.
    from benches import data  # noqa: F401

    os.environ["XDG_CACHE_HOME"] = cache
    function, arguments = pickle.loads(mailbox.read_bytes())
    mailbox.write_bytes(pickle.dumps(function(*arguments)))


if __name__ == "__main__":
    _answer(Path(sys.argv[1]), sys.argv[2])
