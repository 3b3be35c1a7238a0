"""A trainer's own workers, as the trainer sees them."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import socket
import weakref
from multiprocessing.process import BaseProcess
from typing import Any

from ringfeed import _template

# Seconds that the template has to end by itself.
_GRACE = _template.GRACE + 2


# Seconds that each forked template gets to come to life. The last gets as long as it takes.
_FORK_PATIENCE = (3.0, 10.0)


class Crew:
    """Keeps `seats` workers running for whichever daemon it was last told to serve."""

    def __init__(self, seats: int, work: _template.Work, context: Any = None) -> None:
        # Every worker seeds it, and NumPy would import it anew in each, which takes 10 ms or more.
        importlib.import_module("numpy.random")
        self._seats, self._work = seats, work
        self._context = context or multiprocessing.get_context("fork")
        self._orders: socket.socket | None = None
        self._finalizer: weakref.finalize[..., Crew] | None = None

    def serve(self, link: int) -> None:
        """Takes over `link`, a sponsor's socket. A template that has died is replaced."""
        with socket.socket(fileno=link) as sponsor:
            if not (self._orders and _template.offer(self._orders, sponsor)):
                self.close()
                self._start(sponsor)

    def _start(self, sponsor: socket.socket) -> None:
        # A fork deadlocks inside Python if another thread, such as one of gloo's, had its lock.
        limits = _FORK_PATIENCE if self._context.get_start_method() == "fork" else ()
        for limit in (*limits, None):
            template, orders = self._launch(sponsor)
            if _template.greet(orders, limit):
                return
            template.kill()
            self.close()

    def _launch(self, sponsor: socket.socket) -> tuple[BaseProcess, socket.socket]:
        self._orders, orders = socket.socketpair()
        with orders:
            args = sponsor, orders, self._orders, self._seats, self._work
            template = self._context.Process(
                target=_template.main, args=args, name="ringfeed-template", daemon=True
            )
            template.start()
        self._finalizer = weakref.finalize(self, _dismiss, template, self._orders, os.getpid())
        return template, self._orders

    def close(self) -> None:
        """Returns when the processes are gone."""
        if self._finalizer:
            self._finalizer()


def _dismiss(template: BaseProcess, orders: socket.socket, owner: int) -> None:
    if os.getpid() == owner:
        template.terminate()
        template.join(_GRACE)
        template.kill()
        template.join()
    orders.close()
