"""Zero-copy batches from the ringfeed daemon."""

from typing import TYPE_CHECKING, Any

from ringfeed import _command
from ringfeed._batch import Batch
from ringfeed._loader import Loader
from ringfeed._native import VERSION as __version__
from ringfeed._native import DaemonError, Error, SampleError, SpecError

if TYPE_CHECKING:
    from ringfeed._torch.loader import DataLoader as DataLoader
    from ringfeed._torch.prepare import prepare as prepare
else:

    def __getattr__(name: str) -> Any:
        # These import torch, so they are left out of `__all__` and fetched only when asked for.
        if name == "DataLoader":
            from ringfeed._torch.loader import DataLoader

            return DataLoader
        if name == "prepare":
            from ringfeed._torch.prepare import prepare

            return prepare
        raise AttributeError(f"module 'ringfeed' has no attribute {name!r}")


__all__ = ["Batch", "DaemonError", "Error", "Loader", "SampleError", "SpecError", "__version__"]

_command.start_daemons_from_here()
