import csv
import gzip
import io
import json
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.usefixtures("small_blocks")
seeded = settings(
    derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)

# U+0A0A and U+2020 are made of the bytes of a newline and a space in UTF-16.
WORDS = ["a", "é", "😀", "\u0a0a", "\u2020", "\u2028", " ", "\t", '"', ",", ";", "\\", "x" * 40, "word " * 9]
words = st.lists(st.sampled_from(WORDS), max_size=6).map("".join)
text_lines = st.lists(st.just("") | words.map("w{}.".format), max_size=10).map(lambda rest: ["first", *rest])
cells = st.lists(words | st.just("\n"), max_size=3).map(lambda parts: "w" + "".join(parts))
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
line_ends = st.sampled_from(["\n", "\r\n", "\r"])
documents = st.sampled_from(["file", "paragraph", "line"])


@seeded
@given(text_lines, encodings, line_ends, documents, st.booleans(), st.booleans())
def test_text_round_trips_and_resumes(reader, lines, encoding, line_end, documents, packed, unterminated):
    text = "\n".join(lines) + "\n"
    content = (text[:-1] if unterminated and lines[-1] else text).replace("\n", line_end).encode(encoding)
    path = reader.write("a.txt", gzip.compress(content) if packed else content)
    expected = {
        "file": [text],
        "paragraph": re.split("\n\n+", text.strip("\n")),
        "line": [line or "<empty>" for line in lines],
    }
    assert reader.records(path, documents=documents) == expected[documents]
    assert all(len(piece.text) <= 64 for piece in reader.pieces(path, documents=documents))
    reader.assert_resumes(path, documents=documents)


@seeded
@given(st.lists(cells, min_size=1, max_size=6), st.sampled_from(",;\t"), line_ends, st.booleans())
def test_csv_round_trips_and_resumes(reader, texts, delimiter, line_end, quote_all):
    stream = io.StringIO()
    quoting = csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
    writer = csv.writer(stream, delimiter=delimiter, lineterminator="\n", quoting=quoting)
    writer.writerows([("id", "text"), *enumerate(texts)])
    path = reader.write("a.tsv" if delimiter == "\t" else "a.csv", stream.getvalue().replace("\n", line_end))
    assert reader.records(path) == texts
    reader.assert_resumes(path)


@seeded
@given(st.lists(cells, min_size=1, max_size=6), st.booleans(), st.sampled_from([None, 1]), st.booleans())
def test_json_round_trips_and_resumes(reader, texts, as_array, indent, escaped):
    rows = [{"n": [-1.5e-7, None, {"deep": True}], "text": text} for text in texts]
    dumps = json.JSONEncoder(indent=indent, ensure_ascii=escaped).encode
    path = reader.write("a.json", dumps(rows) if as_array else "\n".join(map(dumps, rows)))
    assert reader.records(path) == texts
    reader.assert_resumes(path)


@seeded
@given(text_lines, documents, st.lists(st.integers(1, 400), min_size=1, max_size=3), st.booleans())
def test_damage_is_always_counted_and_resumes(reader, lines, documents, places, cut_archive):
    content = "\n".join(lines).encode()
    if cut_archive:
        content = gzip.compress(content)[: -1 - places[0] % 12]
    else:
        for place in places:
            content = content[:place] + b"\xff" + content[place:]
    path = reader.write("a.txt", content)
    options = {"documents": documents, "encoding": "utf-8"}
    assert "a.txt, line" in reader.refusal(path, **options)
    records = reader.records(path, **options, skip_damaged=True)
    assert "<damaged>" in records
    assert not re.search("[\ud800-\udfff\ufffd]", "".join(records))
    reader.assert_resumes(path, **options, skip_damaged=True)
