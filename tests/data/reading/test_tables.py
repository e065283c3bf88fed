import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from lmkiln.data.reading import csv_rows, json_rows, lines

TEXTS = ["Hello, big world", 'He said "no"\nand left', "NA", "007"]
CSV = 'id,text\n1,"Hello, big world"\n2,"He said ""no""\nand left"\n3,NA\n4,007\n'
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
SEMICOLONS = 'id;text\n1;Hello, big world\n2;"He said ""no""\nand left"\n3;NA\n4;007\n'
SAVED = {
    "clean.csv": CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "utf-16.csv": CSV.encode("utf-16"),
    "packed.CSV.gz": gzip.compress(CSV.encode()),
    "semicolons.csv": SEMICOLONS,
    "hint.csv": "sep=;\n" + SEMICOLONS,
    "title.csv": "Export of reviews, May\n\n" + CSV,
    "padded-title.csv": "Reviews,\n,\n" + CSV,
    "spelling.csv": CSV.replace("id,text", "ID, Text "),
    "spaces.csv": CSV.replace("id,", "id, ").replace('1,"', '1, "').replace('2,"', '2, "'),
    "joined.csv": CSV.replace("3,NA", "\ufeffid,text\n3,NA"),
    "one-column.csv": 'text\nHello, big world\n"He said ""no""\nand left"\nNA\n007\n',
    "quoted.tsv": SEMICOLONS.replace(";", "\t"),
    "clean.jsonl": JSONL,
    "lines.json": JSONL,
    "no-suffix": JSONL,
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_saved_forms_give_the_clean_records(reader, name):
    assert reader.read(name, SAVED[name], documents="line") == TEXTS
    reader.assert_resumes(reader.folder / name)


def test_empty_rows_are_counted(reader):
    assert reader.read("a.csv", "id,text\n\n,\n1, \n2,ok\n") == ["<empty>"] * 3 + ["ok"]
    content = '\n{"text": null}\n{}\n{"text": NaN}\n{"text": "ok"}'
    assert reader.read("a.jsonl", content) == ["<empty>"] * 4 + ["ok"]


@pytest.mark.parametrize(
    "texts",
    [
        ['" An open quote', "plain", 'and its end "'],
        ['"Hello," he said', "plain"],
        ['"Wholly quoted"', "plain"],
        ["plain", 'a 5" nail'],
    ],
)
def test_quotes_in_tsv_can_be_plain_text(reader, texts):
    assert reader.read("a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)) == texts


def test_glue(reader, public_data):
    for name, column, count in [
        ("SST-2", None, 872),
        ("MRPC", "#2 String", 408),
        ("STS-B", "sentence1", 1500),
    ]:
        path = public_data / "glue" / name / "dev.tsv"
        header, *rows = [line.split("\t") for line in path.read_text("utf-8-sig").split("\n")[:-1]]
        expected = [row[header.index(column or "sentence")] for row in rows]
        assert reader.records(path, column=column) == expected
        assert len(expected) == count


@pytest.mark.parametrize(
    "content",
    [
        "1,It was a fine film\n0,It was far too long\n",
        "It was a fine film,good\nIt was far too long,bad\n",
        "It was a fine film\nIt was far too long\n",
    ],
)
def test_a_table_with_no_header_keeps_its_first_row(reader, content):
    assert reader.read("a.csv", content) == ["It was a fine film", "It was far too long"]
    assert "no header" in reader.notices


def test_a_doubtful_header_is_announced_and_can_be_overruled(reader):
    content = "fine film,good\nit was far too long,bad\n"
    assert reader.read("a.csv", content) == ["it was far too long"]
    assert "line 1 is taken as the header" in reader.notices
    assert reader.read("a.csv", content, column="1") == ["fine film", "it was far too long"]


@pytest.mark.parametrize(
    "content",
    ["review;stars\nA fine film, all told;5\n", "Guest\tRating\nreview\tstars\nA fine film, all told\t5\n"],
)
def test_a_header_is_found_without_a_known_name(reader, content):
    assert reader.read("a.tsv", content) == ["A fine film, all told"]


def test_the_only_prose_column_is_chosen(reader):
    content = "Shop reviews\nurl,author,review,stars\nhttp://a/b,Ann Lee,It was a fine film,5\n"
    assert reader.read("a.csv", content) == ["It was a fine film"]
    assert "'review'" in reader.notices
    assert reader.read("a.jsonl", '{"id": "a1", "正文": "今天天气很好啊"}') == ["今天天气很好啊"]


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.csv", "question,answer\nWho is at the door?,It is only me.\n", {}, "'question', 'answer'"),
        ("a.csv", "text,Text \none,two\n", {"column": "TEXT"}, "several columns"),
        ("a.csv", "text,text\nhere is one text,here is another text\n", {}, "'text (1)', 'text (2)'"),
        ("a.tsv", "label\n1\n0\n", {}, "no column plainly"),
        ("a.csv", CSV, {"column": "txet"}, "Did you mean text?"),
        ("a.json", '{"about": "a set of texts", "more": [{"text": "one of those texts"}]}', {}, "'more'"),
    ],
)
def test_an_unclear_column_is_refused(reader, name, content, options, expected):
    message = reader.refuse(name, content, **options)
    assert expected in message
    assert "--data.column" in message


@pytest.mark.parametrize(
    ("name", "bad", "cause"),
    [
        ("a.csv", b"2,too,many", "3 cells instead of 2"),
        ("a.csv", b"too few", "1 cell instead of 2"),
        ("a.csv", b'2,"never closed', "quote is not closed"),
        ("a.csv", b"2,bad \xff byte", "not valid UTF-8"),
        ("a.jsonl", b'{"text": "cut', "not valid"),
        ("a.jsonl", b'{"text": "a"} x', "Extra data"),
        ("a.jsonl", b'{"other": "a"}', "no field 'text'"),
        ("a.jsonl", b'{"text": [1]}', "not text"),
        ("a.jsonl", b'{"text": "\\ud800"}', "not valid Unicode"),
        ("a.jsonl", b"17", "neither"),
        ("a.jsonl", b'{"text": "a", "b": ' + b"[" * 200 + b"]" * 200 + b"}", "limit of 200"),
        ("a.jsonl", b'{"text": ' + b"[" * 100_000, "limit of 200"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_damaged_rows_are_named_or_skipped(reader, name, bad, cause):
    content = b"id,text\n1,one\n%b\n3,two\n" if name == "a.csv" else b'{"text":"one"}\n\n%b\n{"text":"two"}\n'
    message = reader.refuse(name, content % bad)
    assert f"{name}, line 3" in message
    assert cause in message
    assert "--data.skip-damaged" in message
    assert reader.read(name, content % bad, skip_damaged=True)[-2:] == ["<damaged>", "two"]
    reader.assert_resumes(reader.folder / name, skip_damaged=True)


@pytest.mark.parametrize("end", ["", ",", ', {"text": "tw', ', {"text": nu'])
def test_an_array_that_is_cut_short(reader, end):
    content = '[\n{"text": "one"}' + end
    assert "line 2: the JSON is cut short" in reader.refuse("a.json", content)
    assert reader.read("a.json", content, skip_damaged=True) == ["one", "<damaged>"]
    reader.assert_resumes(reader.folder / "a.json", skip_damaged=True)


@pytest.mark.parametrize("bad", ['{"text": two}', '{"text": "a"} {"text": "b"}', "[" * 100_000], ids=len)
def test_a_broken_array_cannot_be_skipped(reader, bad):
    assert "a.json, line 2" in reader.refuse("a.json", f'[{{"text": "one"}},\n{bad}]', skip_damaged=True)


def test_lists_on_lines_are_not_flattened(reader):
    assert "line 1: the record is neither" in reader.refuse("a.jsonl", '["one", "two"]\n["three"]\n')


def test_rows_over_the_limit(reader, small_blocks, monkeypatch):
    for module in (lines, json_rows, csv_rows):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 200)
    long = "word " * 100
    files = {"a.csv": f"id,text\n1,{long}\n2,ok\n", "a.jsonl": f'\n{{"text": "{long}"}}\n{{"text": "ok"}}\n'}
    for name, content in files.items():
        assert "line 2: the record is longer than the limit" in reader.refuse(name, content)
        assert reader.read(name, content, skip_damaged=True)[-2:] == ["<damaged>", "ok"]
        reader.assert_resumes(reader.folder / name, skip_damaged=True)
    assert "limit" in reader.refuse("a.json", json.dumps([long]))
    assert "limit" in reader.refuse("b.csv", 'id,text\n1,"' + "word\n" * 100)


def test_parquet(reader, small_blocks):
    texts = [*TEXTS, None, "long " * 40, "last"]
    path = reader.folder / "part-0"
    far_future = pyarrow.array([2**50] * 7, pyarrow.timestamp("ms"))
    table = pyarrow.table({"n": range(7), "time": far_future, "Text": texts})
    pyarrow.parquet.write_table(table, path, row_group_size=3)
    assert reader.records(path) == [text or "<empty>" for text in texts]
    reader.assert_resumes(path)
    assert "row 1: 'n' holds 0" in reader.refusal(path, column="n")
    assert "can't be read as Parquet" in reader.refuse("a.parquet", path.read_bytes()[:-20])


def test_a_corrupt_parquet_row_group(reader):
    path = reader.folder / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"text": list("abcdef")}), path, row_group_size=2)
    offset = pyarrow.parquet.read_metadata(path).row_group(1).column(0).data_page_offset
    content = path.read_bytes()
    path.write_bytes(content[:offset] + b"\xff" * 8 + content[offset + 8 :])
    assert "row 3: the Parquet data is corrupt" in reader.refusal(path)
    assert reader.records(path, skip_damaged=True) == ["a", "b", "<damaged>", "<damaged>", "e", "f"]
