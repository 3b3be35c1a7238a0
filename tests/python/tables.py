"""Writing tables with pyarrow, and reading them back through a loader."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import ringfeed

# Each way to write a table, and the source that reads it.
WAYS = {"parquet": "parquet", "file": "arrow", "stream": "arrow", "lz4": "arrow", "zstd": "arrow"}

# A worker that believed a file's claims would die under this.
CAPPED = ["prlimit", f"--data={700 << 20}", "--cpu=60"]


def write(way, path, table, rows=7, **options):
    """Writes `table` in row groups or batches of so many `rows`, and returns its source."""
    path = path.with_suffix("." + WAYS[way])
    if way == "parquet":
        pq.write_table(table, path, row_group_size=rows, **options)
    else:
        compression = way if way in ("lz4", "zstd") else None
        options = pa.ipc.IpcWriteOptions(compression=compression, **options)
        new = pa.ipc.new_stream if way in ("stream", "zstd") else pa.ipc.new_file
        with new(str(path), table.schema, options=options) as writer:
            writer.write_table(table, max_chunksize=rows)
    return {"kind": WAYS[way], "path": str(path)}


def spec(source, size=1, **keys):
    return {"source": source, "batch": {"size": size}, **keys}


def read(loader, source, **keys):
    """Each field's values. A batch of one sample has no padding."""
    found = {}
    with loader(spec({**source, **keys})) as batches:
        for batch in batches:
            for name, [value] in batch.items():
                is_array = isinstance(value, np.ndarray | np.generic)
                found.setdefault(name, []).append(value.copy() if is_array else value)
    return found


def plain(found):
    def python(value):
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

    return {name: [python(value) for value in values] for name, values in found.items()}


def drain(daemon, source, size=64):
    """The error that an epoch meets, if any."""
    try:
        with daemon.loader(spec(source, size)) as batches:
            for _ in batches:
                pass
    except (ringfeed.SpecError, ringfeed.SampleError) as error:
        return str(error)
    return None


def mixed(count):
    """A table with most kinds of buffer."""
    rows = range(count)
    return pa.table(
        {
            "id": pa.array(rows, pa.int64()),
            "text": [f"row {at} " + "é" * (at % 19) for at in rows],
            "kind": pa.array(["abc"[at % 3] for at in rows]).dictionary_encode(),
            "tokens": pa.array([list(range(at % 5)) for at in rows], pa.list_(pa.int32())),
            "chat": [[{"role": "user", "n": at or None}] * (at % 3) for at in rows],
        }
    )
