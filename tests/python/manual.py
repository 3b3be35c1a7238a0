"""The manual's pages and snippets, and a folder with all the data that those name."""

import gzip
import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

import sounds
import vocabularies
from pictures import encode, picture
from shards import tar_bytes

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]

JOB = """
[streams.train]
source = { kind = "image_folder", path = "pets" }
shuffle = true
ops = [
  { op = "decode_image" },
  { op = "random_resized_crop", size = 224 },
  { op = "channels_first" },
  { op = "normalize", mean = [0.485, 0.456, 0.406], std = [0.229, 0.224, 0.225] },
]
batch = { size = 4, last = "drop" }
"""


def snippets(language):
    """The page's name and the text of each."""
    pattern = re.compile(rf"^```({language})\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [(page.name, it[2]) for page in PAGES for it in pattern.finditer(page.read_text())]


def write_data(root):
    def put(path, data):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(data.encode() if isinstance(data, str) else data)

    def lines(rows):
        return "".join(f"{json.dumps(row)}\n" for row in rows).encode()

    put("job.toml", JOB)
    jpeg, flac = encode(picture(), "JPEG"), sounds.encode(sounds.sound(8000))
    for n in range(300):
        put(f"data/train/{'cat' if n % 2 else 'dog'}/{n}.jpg", jpeg)
    for n in range(11):
        put(f"pets/{'cat' if n < 6 else 'dog'}/{n:03}.jpg", jpeg)
        put(f"photos/any/{n}.jpg", jpeg)
        put(f"commands/yes/{n}.flac", flac)
    put("pets/dog/README.txt", "Dogs.")
    put("train.jsonl", lines([{"path": "commands/yes/1.flac", "duration": 0.5, "text": "yes"}] * 9))
    shard = tar_bytes([("0.jpg", jpeg), ("0.cls", b"1")])
    for n in range(100):
        put(f"shards/train-{n:03}.tar.gz", gzip.compress(shard))
        put(f"bucket/train/shard-{n:03}.tar", shard)

    tokens, offsets = np.arange(40_000, dtype=np.uint16), np.arange(0, 40_001, 100)
    for name in ["web.bin", "code.bin", "train.bin"]:
        put(name, tokens.tobytes())
    arrays = {"tokens": tokens, "web": tokens, "offsets": offsets, "web-offsets": offsets}
    arrays |= {"shards/x-0": np.ones((4, 3)), "shards/x-1": np.ones((4, 3)), "y": np.arange(8)}
    for name, array in (arrays | {"shapes": [[47, 70, 3]] * 11}).items():
        np.save(root / name, array)
    np.savez(root / "mnist", x_train=np.ones((8, 28, 28)), y_train=np.arange(8), x_test=[1])

    table = pa.table({"text": ["the cat sat on the mat"] * 8, "score": [1.0, None] * 4})
    pq.write_table(table, root / "data/train-0.parquet")
    (root / "saved/train").mkdir(parents=True)
    with pa.ipc.new_stream(root / "saved/train/data-0.arrow", table.schema) as writer:
        writer.write(table)
    chats = lines([{"messages": [{"role": "user", "content": "Hello"}]}] * 8)
    put("chats/0.jsonl.zst", zstandard.compress(chats))
    put("train.csv", "zip,age\n01234,30\n98765,\n")
    put("corpus.txt", "one\ntwo\n")
    (root / "gpt2").mkdir()
    vocabularies.trained(root / "gpt2")
