"""Gives access to the files of a Debian package, with no need for root."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def files(package: str, pattern: str) -> Iterator[list[Path]]:
    """The files that match `pattern` under the root: the installed ones, or a download's."""
    if installed := sorted(Path("/").glob(pattern)):
        yield installed
        return
    with tempfile.TemporaryDirectory() as root:
        try:
            subprocess.run(
                ["apt-get", "download", package], cwd=root, check=True, stdout=sys.stderr
            )
            subprocess.run(["dpkg", "-x", *Path(root).glob("*.deb"), root], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise SystemExit(
                f"cannot fetch {package} ({error}); run `apt-get update`, or install "
                f"the package so that its files are at /{pattern}"
            ) from error
        yield sorted(Path(root).glob(pattern))
