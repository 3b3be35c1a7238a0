"""The rank and the world size that torch knows."""

from __future__ import annotations

import sys
from typing import Any

from ringfeed import _native


def _distributed() -> Any:
    # A process that has not imported it cannot have initialised it.
    distributed = sys.modules.get("torch.distributed")
    is_up = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed if is_up else None


def of_world() -> tuple[int, int] | None:
    distributed = _distributed()
    return (distributed.get_rank(), distributed.get_world_size()) if distributed else None


def of_group(group: object) -> tuple[int, int]:
    distributed = _distributed()
    if not distributed:
        raise _native.SpecError("group needs torch.distributed; call init_process_group first")
    # This is what `new_group` gives to the processes that it leaves out.
    if isinstance(group, int) and group == distributed.GroupMember.NON_GROUP_MEMBER:
        raise _native.SpecError(
            f"rank {distributed.get_rank()} is not in group; give each process its own group"
        )
    if not isinstance(group, distributed.ProcessGroup):
        raise _native.SpecError(
            f"group must be a torch process group, not {type(group).__name__};"
            " take one from new_group, or from a device mesh's get_group"
        )
    try:
        return distributed.get_rank(group), distributed.get_world_size(group)
    except (RuntimeError, ValueError) as error:
        raise _native.SpecError(f"group cannot be used; was it destroyed? {error}") from error
