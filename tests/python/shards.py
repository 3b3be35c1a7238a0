"""Writing tar shards, and reading a stream back as samples."""

import gzip
import io
import tarfile

import numpy as np
import zstandard

PACKERS = {"": bytes, ".gz": gzip.compress, ".zst": zstandard.compress}


def add_member(tar, name, data):
    member = tarfile.TarInfo(name)
    member.size = len(data)
    tar.addfile(member, io.BytesIO(data))


def tar_bytes(members, form=tarfile.PAX_FORMAT):
    """`members` are pairs of a name and bytes."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=form) as tar:
        for name, data in members:
            add_member(tar, name, data)
    return out.getvalue()


def numbered_shards(folder, shards, rows, ending=""):
    """Sample n has the text "text n" and the class n. Returns a glob of the shards."""
    folder.mkdir(exist_ok=True)
    for shard in range(shards):
        members = []
        for n in range(shard * rows, (shard + 1) * rows):
            members += [(f"{n:05}.txt", b"text %d" % n), (f"{n:05}.cls", b"%d" % n)]
        (folder / f"s-{shard:03}.tar{ending}").write_bytes(PACKERS[ending](tar_bytes(members)))
    return str(folder / f"s-*.tar{ending}")


def samples(loader):
    """One epoch as a dict for each sample, without padding."""
    found = []
    for batch in loader:
        for row in range(batch.count):
            found.append({name: _value(batch, name, row) for name in batch})
    return found


def _value(batch, name, row):
    value = batch[name][row]
    if isinstance(value, np.ndarray):
        return value[: batch.lengths(name)[row]].tolist()
    return value.item() if isinstance(value, np.generic) else value
