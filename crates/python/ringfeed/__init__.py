"""Zero-copy batches from the ringfeed daemon."""

from ringfeed import _command
from ringfeed._batch import Batch
from ringfeed._loader import Loader
from ringfeed._native import VERSION as __version__
from ringfeed._native import DaemonError, Error, SampleError, SpecError

__all__ = ["Batch", "DaemonError", "Error", "Loader", "SampleError", "SpecError", "__version__"]

_command.start_daemons_from_here()
