"""The `jsonl` source against Python's json and pyarrow, and on the files that people have."""

import gzip
import io
import json
import math
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jobs import job, run
from shards import samples, tar_bytes
from texts import FORMS, Files, assert_says

CHATS = Path(__file__).parents[2] / "examples/python/chats.py"
LETTERS = 'ab "\\/\n\r\t\b\f\0\x7fé日\u2028🙂'


@pytest.fixture
def files(loader, tmp_path):
    return Files("jsonl", loader, tmp_path)


def jsonl(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def column(values):
    return jsonl({"x": value} for value in values)


def records(count):
    rng = random.Random(0)

    def text():
        return "".join(rng.choices(LETTERS, k=rng.randrange(30)))

    return [
        {
            "id": rng.randrange(-(2**63), 2**63) >> rng.randrange(64),
            "score": rng.choice([rng.gauss() * 10.0 ** rng.randrange(-300, 300), 3, -0.0, 5e-324]),
            "ok": rng.random() < 0.5,
            "té\nxt": text(),
            "tokens": [rng.randrange(50_000) for _ in range(rng.randrange(5))],
            "vector": [rng.random(), 1, 2.5],
            "spans": [[1, n]] * rng.randrange(3),
            "mask": [True, False][: rng.randrange(3)],
            "messages": [{"role": "user", "content": text()}] * rng.randrange(3),
            "meta": {"n": n, "none": None, "uneven": [[1], [2, 3]]},
        }
        for n in range(count)
    ]


def test_samples_equal_pythons(files):
    rows = records(300)
    for options in [{}, {"ensure_ascii": False, "separators": (",", ":"), "sort_keys": True}]:
        assert files.read(jsonl(rows[:100], **options), jsonl(rows[100:])) == rows


def test_types_equal_pyarrows(files):
    import pyarrow as pa
    import pyarrow.json

    text = jsonl(records(64))
    batch = next(iter(files.open(text)))
    schema = pyarrow.json.read_json(io.BytesIO(text.encode())).schema
    assert list(batch) == schema.names
    for field in schema:
        kind, rank = field.type, 1
        while pa.types.is_list(kind):
            kind, rank = kind.value_type, rank + 1
        if pa.types.is_primitive(kind):
            array = batch[field.name]
            assert (pa.from_numpy_dtype(array.dtype), array.ndim) == (kind, rank)
        else:
            assert isinstance(batch[field.name], list)


def test_every_form_gives_the_same_samples(files):
    rows = records(5)
    for name, form in FORMS.items():
        assert files.read(form(jsonl(rows, ensure_ascii=False))) == rows, name


def test_what_only_python_writes_is_read(files):
    odd = {"a": ["\ud800", math.inf, 2**70], "deep": json.loads("[" * 127 + "]" * 127)}
    rows = [{"x": x, "nested": odd} for x in [math.inf, -math.inf, math.nan]]
    assert json.dumps(files.read(jsonl(rows))) == json.dumps(rows)
    assert files.read('{"a": 1, "b": 2, "a": "last"}') == [{"a": "last", "b": 2}]
    path = files.folder / "a.tar"
    path.write_bytes(tar_bytes([("0.json", json.dumps(odd).encode())]))
    tar = files.loader({"source": {"kind": "tar", "path": str(path)}, "batch": {"size": 1}})
    assert samples(tar) == [{"json": odd}]


BAD = {
    '{"n": "7", "s": "a"}': 'the column "n" is int64, which cannot hold "7"',
    '{"n": 1, "s": 5}': 'the column "s" is text, which cannot hold 5',
    '{"n": 9223372036854775808, "s": "a"}': "cannot hold 9223372036854775808",
    '{"n": [1], "s": "a"}': "cannot hold [1]",
    '{"n": null, "s": "a"}': 'the column "n" is null; source.fill',
    '{"n": 1}': 'the column "s" is missing; source.fill',
    '{"n": 1, "s": "\\ud83d"}': 'in the column "s", the text has the lone surrogate \\ud83d',
    '{"n": 1, "s": "caf\udce9"}': "it is not UTF-8",
    '{"n": 1.5, "s": "cut': 'in the column "s", it is not JSON: it ends too early',
    '{"n": 01, "s": "a"}': 'in the column "n", it is not JSON: expected a value at byte 7',
    "{'n': 1, 's': 'a'}": "expected a key in double quotes",
    '{"n": 1, "s": "a"}{"n": 2, "s": "b"}': "expected the end at byte 19",
    '{"n": 1, "s": "\t"}': "a control character",
    "[1, 2]": "it is no JSON object",
    '{"n": 1, "s": "a", "z": ' + "[" * 100_000: "nested more than 128 deep",
    '{"n": 1, "s": "a", "z": ' + "9" * 5000 + "}": "more than 4300 digits",
}


def test_a_bad_row_fails_alone_and_changes_no_type(files, caplog):
    rows = [{"n": n, "s": "a"} for n in range(40)]
    text = jsonl(rows) + "".join(f"\n{line}\n" for line in BAD)
    content = text.encode(errors="surrogateescape")
    good, bad = files.outcomes(content)
    assert repr(good) == repr(rows)
    assert_says(bad, *BAD.values())
    assert_says(bad, *(f"line {42 + 2 * n} of {files.folder}/1/a.jsonl" for n in range(len(BAD))))
    assert '"n" is int64, which cannot hold the values in 3 rows, first line 42 of' in caplog.text

    spec = files.spec(gzip.compress(content))
    skipping = files.loader({**spec, "on_error": "skip"})
    assert samples(skipping) == rows
    assert skipping.stats()["failed"] == len(BAD)
    done = run("check", job(files.folder, train=spec))
    assert done.returncode == 1
    assert all(part in done.stdout for part in BAD.values()), done.stdout


def test_types_come_from_all_rows_of_all_files(files, caplog):
    batch = next(iter(files.open(column(range(5000)), column([1, 0.5]))))
    assert batch["x"].dtype == np.float64
    assert "is float64 only because of 1 row, first line 2 of" in caplog.text
    lists = [[1, 2], [3, 4], [5]]
    assert files.column("x", column(lists[:2]), column(lists[2:])) == lists


@pytest.mark.parametrize(
    "values",
    [[1, "a", 2, "b"], [2**64 - 1, 2**63, 5], [[[1], [2, 3]]], [[1, None]], [[], []], [None]],
)
def test_values_that_no_array_holds_arrive_as_they_are(files, values):
    assert repr(next(iter(files.open(column(values))))["x"]) == repr(values)


def test_an_integer_is_never_rounded(files):
    good, bad = files.outcomes(column([0.5, 2**53, 2**53 + 1, 2**63 - 1, 2**70, 2**70 + 1]))
    assert good == [{"x": 0.5}, {"x": 2**53}, {"x": 2**70}]
    assert_says(bad, *(f"cannot hold {n}" for n in [2**53 + 1, 2**63 - 1, 2**70 + 1]))


def test_columns_choose_and_order_the_keys(files, caplog):
    text = jsonl([{"a": 1, "b": "x", "rare": 0}, {"b": "y", "a": 2}, {"a": 3, "b": "z"}])
    assert [*files.read(text)[0]] == ["a", "b"]
    assert "passed over keys that few rows have: rare" in caplog.text
    assert [*files.read(text, columns=["b", "a"])[0]] == ["b", "a"]
    assert files.column("rare", text, fill={"rare": -1}) == [0, -1, -1]
    assert 'no row has the column "c"' in files.refusal(text, columns=["c"])
    assert "source.fill.c: no such column" in files.refusal(text, fill={"c": 1})


def test_fill_stands_in_for_nulls_and_missing_keys(files):
    full = {"i": 1, "f": 0.5, "s": "a", "list": [1, 2], "nested": {"a": None}}
    text = jsonl([full, dict.fromkeys(full), {}])
    fill = {"i": -1, "f": -math.inf, "s": "", "list": [], "nested": None}
    assert files.read(text, fill=fill) == [full, fill, fill]
    assert files.column("x", column([[1, None], None]), fill={"x": 9}) == [[1, 9], [9, 9]]
    assert files.column("x", column([None]), fill={"x": "a"}) == ["a"]
    assert "source.fill.i: expected int64" in files.refusal(text, fill={"i": 0.5})
    assert_says(files.outcomes(column([{}, None]))[1], 'the column "x" is null')


def test_types_can_be_set(files):
    for kind, values, expected in [
        ("text", ["a", 7, "b"], ["a", "7", "b"]),
        ("json", [1, None, "\ud800", [2]], [1, None, "\ud800", [2]]),
        ("int64", [1.0, 2], [1, 2]),
        ("float64", [[1], [2, 3]], [[1.0], [2.0, 3.0]]),
    ]:
        assert repr(files.column("x", column(values), types={"x": kind})) == repr(expected)


def test_other_json_is_refused_with_the_cause(files):
    rows = records(3)
    for text in [json.dumps(rows), json.dumps(rows, indent=2), "[\n{},\n{},\n{}\n]"]:
        assert "it is one JSON array" in files.refusal(text)
    assert "it is one JSON array" in files.refusal(json.dumps(rows * 400), max_line_size=1000)
    assert "over several lines" in files.refusal(jsonl(rows, indent=2))
    assert "at line 1, it is no JSON object: a,b" in files.refusal("a,b\n1,2\n")


def test_endless_keys_are_refused_unless_columns_are_named(files):
    wide = jsonl([{**dict.fromkeys(map(str, range(200_000)), 0), "x": 1}])
    long = jsonl({"x": 1, str(n): 0} for n in range(5000))
    for text in [wide, long]:
        assert "more than 4096 different keys" in files.refusal(text)
        assert set(files.column("x", text, columns=["x"], size=5000)) == {1}


def test_a_folder_gives_its_data_files(files):
    (files.folder / "a.jsonl").write_text(column([1]))
    (files.folder / "b.json.gz").write_bytes(gzip.compress(column([2]).encode()))
    (files.folder / "info.json").write_text("{\n}")
    source = {"kind": "jsonl", "path": str(files.folder)}
    assert samples(files.loader({"source": source, "batch": {"size": 2}})) == [{"x": 1}, {"x": 2}]


def test_the_chat_example_labels_the_answers_alone(tmp_path):
    def counts(*args):
        done = subprocess.run([sys.executable, CHATS, *args], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        first, second = re.findall(r"(\d+) tokens, (\d+) with a label.* (\d+)\.", done.stdout)
        assert first[:2] == second[:2]
        return [*map(int, first)]

    turns = [(n, k) for n in range(500) for k in range(1 + n % 4)]
    answers = sum(len(f"It is {n + k}.<|end|>\n") for n, k in turns)
    others = sum(len(f"<|user|>\nWhat is {n} + {k}?<|end|>\n<|assistant|>\n") for n, k in turns)
    tokens, targets, percent = counts()
    assert (tokens, targets) == (answers + others, answers)
    assert percent >= 90

    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.save(str(tmp_path / "words.json"))
    chat = [{"role": "user", "content": "a b c"}, {"role": "assistant", "content": "d e"}]
    (tmp_path / "a.jsonl").write_text(jsonl([{"messages": chat[:1]}, {"messages": chat, "id": 1}]))
    assert counts(tmp_path / "a.jsonl", "--tokenizer", tmp_path / "words.json")[:2] == [7, 2]
