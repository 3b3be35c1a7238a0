"""A rank's record of every batch that it took, through all its lives."""

from pathlib import Path

import numpy as np

RECORD = np.dtype(
    [
        ("position", "i8"),  # The batches before it, over all epochs.
        ("digest", "u8"),
        ("time", "f8"),
        ("pid", "i4"),
        ("rehashed", "i4"),  # Held batches that were found unchanged at this step.
        ("descriptors", "i4"),
    ]
)

# More descriptors than in the quiet run: a held batch keeps a dead daemon's ring open, and how
# many segments a ring has depends on timing.
_SPARE = 5


def read(path: Path) -> np.ndarray:
    return np.fromfile(path, RECORD, length(path))


def length(path: Path) -> int:
    return path.stat().st_size // RECORD.itemsize


def compare(records: np.ndarray, quiet: np.ndarray) -> str | None:
    """What is wrong with `records`, which go round the epochs of `quiet` again and again."""
    if not len(records):
        return "it took no batch"
    positions = records["position"]
    # A new process goes back to its checkpoint.
    advance, is_new = np.diff(positions, prepend=-1), np.diff(records["pid"], prepend=0) != 0
    if len(gaps := positions[np.where(is_new, advance > 1, advance != 1)]):
        return f"it jumped to step {gaps[0]}"
    if len(wrong := positions[records["digest"] != quiet["digest"][positions % len(quiet)]]):
        return f"step {wrong[0]} differs from the quiet run's ({len(wrong)} in all)"
    if (most := records["descriptors"].max()) > (usual := quiet["descriptors"].max()) + _SPARE:
        return f"it had {most} descriptors, and {usual} in the quiet run"
    return None
