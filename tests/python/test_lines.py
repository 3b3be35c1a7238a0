"""The `lines` source, and what all text sources share."""

import gzip
import random

import pytest
import zstandard

import ringfeed
from shards import samples
from texts import FORMS, Files, assert_says

LINES = ["first", "  café 日本語 🙂 ", "a\tb\x0cc\u2028d\x85e", '"quoted', "\0", "x"]
TEXT = "".join(f"{line}\n" for line in LINES)


@pytest.fixture
def files(loader, tmp_path):
    return Files("lines", loader, tmp_path)


def test_every_form_gives_the_same_lines(files):
    for name, form in FORMS.items():
        assert files.column("text", form(TEXT)) == LINES, name


def test_lines_equal_pythons_in_any_order(files):
    rng = random.Random(0)
    ends, sizes = ["\n", "\r\n", "\r", "\n\n"], [1, 10, 100, 1000]
    lines = [f"{n}{'é' * rng.choice(sizes)}" for n in range(3000)]
    lines[1000] *= 300_000 // len(lines[1000])
    texts = ["".join(line + rng.choice(ends) for line in part) for part in (lines, lines[::-1])]
    spec = files.spec(texts[0], "", texts[1], size=500)
    expected = []
    for path in spec["source"]["path"]:
        with open(path, encoding="utf-8") as file:
            expected += [line.rstrip("\n") for line in file if line.strip()]
    assert [sample["text"] for sample in samples(files.loader(spec))] == expected
    shuffled = files.loader({**spec, "shuffle": True})
    found = {i: text for b in shuffled for i, text in zip(b.indices, b["text"], strict=True)}
    assert found == dict(enumerate(expected))


def test_a_line_that_is_not_utf8_fails_alone(files, caplog):
    text = "one\r\n\r\ncafé\r\n" + "\n" * 70_000 + "naïve\nlast"
    good, bad = files.outcomes(text.encode("cp1252"))
    assert good == [{"text": "one"}, {"text": "last"}]
    assert_says(bad, "line 3 of", "line 70004 of")
    assert_says(bad, "a.lines: it is not UTF-8 (byte 4 is 0xe9)", "Windows-1252")
    assert "2 rows cannot be read, first line 3" in caplog.text


@pytest.mark.parametrize("kind", ["lines", "jsonl", "csv"])
def test_what_is_no_text_is_refused_with_the_cause(loader, tmp_path, kind):
    files = Files(kind, loader, tmp_path)
    for encoding in ["utf-16-le", "utf-16-be"]:
        assert "without a byte-order mark" in files.refusal('{"a": "é"}\n'.encode(encoding) * 3)
    assert "a binary file" in files.refusal(random.Random(0).randbytes(5000))
    assert "found no row in" in files.refusal("\n \n", "")


def test_a_line_may_be_as_long_as_the_limit(files):
    assert files.column("text", "ab\r\nabcde\r\n\r\n\r\nc", max_line_size=5) == ["ab", "abcde", "c"]
    message = files.refusal("ab\n\nabcdef\n", max_line_size=5)
    assert "line 3 is longer than 5 B" in message
    assert "source.max_line_size" in message


@pytest.mark.parametrize("pack", [gzip.compress, zstandard.compress])
def test_bombs_are_refused_in_little_memory(serve, tmp_path, pack):
    daemon = serve("--workers", 1, wrapper=["prlimit", f"--data={300 << 20}", "--cpu=30"])
    line, newlines = (pack(byte * (16 << 20)) * 256 for byte in [b"a", b"\n"])
    for kind, content, option in [
        ("lines", newlines, "max_expansion"),
        ("lines", pack(b"a\n" * (8 << 20)) * 256, "max_expansion"),
        ("lines", line, "max_line_size"),
        ("jsonl", pack(b'{"a": 1}\n{"a": "') + line, "max_line_size"),
        ("csv", pack(b'a,b\n1,"2\n') + line, "max_line_size"),
    ]:
        (tmp_path / "bomb").write_bytes(content)
        source = {"kind": kind, "path": str(tmp_path / "bomb")}
        with pytest.raises(ringfeed.SpecError, match=rf"bomb: .*raise source\.{option}"):
            daemon.loader({"source": source, "batch": {"size": 1}})
