"""Streams of given texts."""

import tarfile

from shards import add_member


def text_spec(folder, texts, ops, extension="txt", **keys):
    """Saves `texts`, strings or bytes, as a tar, and returns a spec that reads them in order."""
    with tarfile.open(folder / "texts.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
        for position, text in enumerate(texts):
            data = text
            if isinstance(text, str):
                # The source takes one byte-order mark off a text.
                data = text.encode("utf-8-sig" if text.startswith("\ufeff") else "utf-8")
            add_member(tar, f"{position:06}.{extension}", data)
    source = {"kind": "tar", "path": str(folder / "texts.tar")}
    return {"source": source, "ops": ops, "batch": {"size": 32}, **keys}


def rows(batches, field="tokens"):
    """The rows of `field`, without their padding."""
    return [
        row[:length].tolist()
        for batch in batches
        for row, length in zip(batch[field], batch.lengths(field), strict=True)
    ]


def tokenized(loader, folder, texts, **keys):
    """What `tokenize` with `keys` makes of `texts`."""
    with loader(text_spec(folder, texts, [{"op": "tokenize", **keys}])) as batches:
        return rows(batches)
