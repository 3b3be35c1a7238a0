"""The `csv` source against Python's csv and pyarrow, and on the files that people have."""

import csv
import io
import math
import random

import pytest

from texts import BOM, FORMS, Files, assert_says

CLEAN = 'id,name,score\n1,"Zoë, ""Z""",1.5\n2,b;c,-2\n3,,1e3\n'
ROWS = [
    {"id": 1, "name": 'Zoë, "Z"', "score": 1.5},
    {"id": 2, "name": "b;c", "score": -2.0},
    {"id": 3, "name": "", "score": 1000.0},
]


@pytest.fixture
def files(loader, tmp_path):
    return Files("csv", loader, tmp_path)


def written(rows, **options):
    writer = csv.DictWriter(out := io.StringIO(newline=""), rows[0], **options)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def records(count):
    rng = random.Random(0)
    return [
        {
            "text": "".join(rng.choices('ab ,;\t|"\n\r\\é🙂', k=rng.randrange(400))),
            "id": rng.randrange(-(2**63), 2**63) >> rng.randrange(64),
            "score": rng.choice([rng.gauss() * 10.0 ** rng.randrange(-300, 300), 3, math.inf]),
            "ok": rng.random() < 0.5,
        }
        for _ in range(count)
    ]


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_samples_equal_what_python_wrote(files, delimiter):
    rows = records(1500)
    plain = written(rows, delimiter=delimiter)
    quoted = written(rows[:50], delimiter=delimiter, quoting=csv.QUOTE_ALL, lineterminator="\n")
    assert files.read(plain, quoted, size=500) == rows + rows[:50]


def test_samples_and_types_equal_pyarrows(files):
    import pyarrow.csv

    text = 'a,b,c,d,e,f\n007, 1.,true,x,"5",NA\n-2,.5,False,1,"6",null\n3,2,TRUE,y,"7",z\n'
    options = pyarrow.csv.ParseOptions(newlines_in_values=True)
    table = pyarrow.csv.read_csv(io.BytesIO(written(records(50)).encode()), parse_options=options)
    pyarrow.csv.write_csv(table, out := io.BytesIO())
    for content in [text.encode(), out.getvalue()]:
        expected = pyarrow.csv.read_csv(io.BytesIO(content), parse_options=options).to_pylist()
        assert repr(files.read(content)) == repr(expected)


def test_every_form_gives_the_same_samples(files):
    for name, form in FORMS.items():
        assert repr(files.read(form(CLEAN))) == repr(ROWS), name
    for first in ["sep=:", '"sep=:"']:
        assert files.read(f"{BOM}{first}\r\n{written(ROWS, delimiter=':')}") == ROWS
    assert files.read(written(ROWS, delimiter=" "), delimiter=" ") == ROWS
    assert files.read(CLEAN.replace("\n", ",,\n")) == ROWS
    assert files.read(CLEAN.replace("id,name,score", " id, name ,score")) == ROWS


def test_rows_that_are_no_samples_are_passed_over_and_reported(files, caplog):
    assert files.read(f",,\n{CLEAN},,\n , ,\n,\n{BOM}{CLEAN}") == ROWS * 2
    assert "passed over 3 rows of separators alone, first line 6" in caplog.text
    assert "passed over 1 row like the header, first line 9" in caplog.text
    assert files.column("a", 'a\nx;y\n""\n\na\n') == ["x;y", "", "a"]


@pytest.mark.parametrize("delimiter", ",;")
def test_a_title_is_refused_with_the_option_that_mends_it(files, delimiter):
    for title in ["Results\n\n", "Results, May\n\n", "Results__\n__\n"]:
        text = title.replace("_", delimiter) + written(ROWS, delimiter=delimiter)
        assert "skip_rows = 2" in files.refusal(text), title
        assert files.read(text, skip_rows=2) == ROWS


def test_a_file_may_have_no_header(files, caplog):
    text = CLEAN.partition("\n")[2]
    assert files.read(text, names=[*ROWS[0]]) == ROWS
    assert files.column("b", CLEAN, names=["a", "b", "c"], skip_rows=1)[1] == "b;c"
    assert "but `names` has 2" in files.refusal(text, names=["a", "b"])
    files.read("0,1\n5,6\n")
    assert "looks like a row" not in caplog.text
    files.read(text)
    assert "line 1 is taken as the header but looks like a row" in caplog.text


def test_names_that_are_empty_or_repeated(files):
    assert files.read(",a\n0,x\n") == [{"Unnamed: 0": 0, "a": "x"}]
    assert 'has "a" twice' in files.refusal("a,a,b\n1,2,3\n")
    assert "column 2 has a value at line 2, but no name" in files.refusal("a,,b\n1,2,3\n")
    assert files.read("a,a,,b\n1,2,3,4\n", columns=["b"]) == [{"b": 4}]


def test_ambiguous_files_are_refused(files):
    commas = "a;b\n1;1,5\n2;-2,25e1\n3;4\n"
    assert "set `decimal`" in files.refusal(commas)
    assert files.column("b", commas, decimal=",") == [1.5, -22.5, 4]
    assert files.column("b", commas, types={"b": "text"})[0] == "1,5"
    assert "between thousands" in files.refusal('a\n"1,234.5"\n"2,000"\n')
    assert "may be its delimiter" in files.refusal("a,b;c\n1,2;3\n")


def test_a_stray_quote_hides_no_row(files):
    unclosed, closed_later = 'a\tb\n1\t"x\n2\ty\n', 'a\tb\n1\t"x\n2\t"y"\n'
    assert "from line 2 to line 3, a quote is never closed" in files.refusal(unclosed)
    assert "quoting = false" in files.refusal(closed_later)
    assert files.column("b", closed_later, quoting=False) == ['"x', '"y"']
    assert files.column("b", 'a,b\n1,5" disk\n') == ['5" disk']


BAD = {
    "1": "it has 1 cell, but the file has 2 columns",
    "1.5,a,b": "it has 3 cells",
    "x,a": 'the column "n" is int64, which cannot hold "x"',
    "9223372036854775808,a": 'cannot hold "9223372036854775808"',
    '"1,5",a': "source.decimal",
    ",a": 'the column "n" has no value; source.fill',
    "NA,a": 'the column "n" has no value',
    "1,caf\udce9": 'in the column "s", it is not UTF-8',
    '1,"a"b': "text follows a closing quote",
    '1,"cut': "a quote is never closed",
}


def test_a_bad_row_fails_alone_with_its_physical_line(files):
    rows = [{"n": n, "s": "two\r\nlines"} for n in range(40)]
    text = written(rows) + "".join(f"\n{line}\n" for line in BAD)
    good, bad = files.outcomes(text.encode(errors="surrogateescape"))
    assert repr(good) == repr(rows)
    assert_says(bad, *BAD.values())
    assert_says(bad, *(f"line {83 + 2 * n} of {files.folder}/1/a.csv" for n in range(len(BAD))))


def test_a_change_of_type_or_spelling_is_reported(files, caplog):
    assert files.column("a", "a\n1\n2\n3\nx\ny\n") == [*"123xy"]
    assert "is read as text, because it is not int64 in 2 rows, first line 5" in caplog.text
    assert files.column("a", f"a\n{2**64}\n") == [str(2**64)]
    assert files.column("a", "a\n007\n") == [7]
    assert "loses leading zeros in 1 row" in caplog.text


def test_types_and_fill(files):
    text = 'zip,n,s,tags\n007,1.0,,"[""a""]"\n010,NA,NA,\n'
    types = {"zip": "text", "n": "int64", "tags": "json"}
    expected = [
        {"zip": "007", "n": 1, "s": "?", "tags": ["a"]},
        {"zip": "010", "n": -1, "s": "NA", "tags": []},
    ]
    assert repr(files.read(text, types=types, fill={"n": -1, "s": "?", "tags": []})) == repr(
        expected
    )
    assert_says(files.outcomes("a\n[1\n", types={"a": "json"})[1], "it is not JSON")


def test_files_are_matched_by_name(files):
    expected = [{"a": 1.0, "b": "x"}, {"a": 2.5, "b": "y"}]
    assert repr(files.read("a,b\n1,x\n", "a,b\n", "", "b;a\ny;2.5\n")) == repr(expected)
    assert 'b.csv has no column "b", only a' in files.refusal("a,b\n1,x\n", "a\n2\n")
    assert files.column("b", "a,b\n1,x\n", "a\n2\n", fill={"b": "-"}) == ["x", "-"]


def test_very_wide_files_are_refused(files):
    def wide(width):
        return "".join(",".join(f"{mark}{n}" for n in range(width)) + "\n" for mark in ["c", ""])

    assert files.read(wide(4096))[0]["c4095"] == 4095
    assert "more than 4096 columns" in files.refusal(wide(5000))
    assert files.read(wide(5000), columns=["c4999"]) == [{"c4999": 4999}]
    assert "more than 65536 columns" in files.refusal("," * 1_000_000 + "a\n", columns=["a"])
