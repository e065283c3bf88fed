"""A JSON object whose records are a list under one of its keys."""

import json

import pytest

import lmkiln
from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.reading.rows import read_rows
from lmkiln.util.events import Reporter

RECORDS = [{"text": "One is here."}, {"text": "Two is here."}]
TURNS = [{"role": "user", "content": "Hello there, you."}]


def written(folder, value, indent=None):
    (folder / "a.json").write_text("\n" + json.dumps(value, indent=indent) + "\n\n", encoding="utf-8")
    return folder / "a.json"


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "wrapper",
    [
        {"version": "1", "data": RECORDS},
        {"reviews": RECORDS, "count": 2},
        {"about": "These are a few of our reviews.", "features": [{"name": "text"}], "rows": RECORDS},
        {"test": RECORDS[:1], "train": RECORDS},
        {"data": [record["text"] for record in RECORDS]},
    ],
)
def test_the_records_inside_are_read_and_reading_can_go_on_after_any(tmp_path, wrapper, indent):
    corpus = Corpus.find([str(written(tmp_path, wrapper, indent))], ReadOptions(), Reporter())
    pieces = [piece for _, piece in corpus.pieces()]
    assert [{"text": piece.text} for piece in pieces] == RECORDS
    assert [piece for _, piece in corpus.pieces(0, pieces[0].cursor)] == pieces[1:]


@pytest.mark.parametrize(
    "record",
    [
        {"text": "It is a record.", "data": RECORDS},
        {"body": "It is a record.", "tags": [{"id": 1}]},
        {"about": "It is a record.", "ids": [1, 2]},
    ],
)
def test_an_object_that_is_a_record_stays_one(tmp_path, record):
    assert [each["text"] for each in lmkiln.records(written(tmp_path, record, 1))] == ["It is a record."]


@pytest.mark.parametrize("value", [{"messages": TURNS}, {"data": [{"messages": TURNS}]}])
def test_a_conversation_is_not_taken_apart(tmp_path, value):
    (file,) = Corpus.find([str(written(tmp_path, value, 1))], ReadOptions(), Reporter()).files
    assert [row.fields for row in read_rows(file, ReadOptions(), Reporter())] == [{"messages": TURNS}]
