"""Text in the user's data that doesn't reach the model is named in a notice, whatever the task."""

import json

import pytest
from support import sentences, write_lines
from tokenizers import Tokenizer, normalizers

from lmkiln.data.reading.unused_fields import WatchedFields

OWN_TASK = """
import lmkiln

class Own(lmkiln.ExampleTask):
    def examples(self, records):
        for record in records:
            ids = self.encode(record["text"] + record.get("summary"))[:16]
            yield [{"input_ids": ids, "labels": ids}]
"""


def rows():
    """Only the last row has a remark."""
    found = [
        {"id": f"row-{n}", "url": "https://example.org/a/b", "text": line, "summary": line[::-1], "notes": "Ask Ann."}
        for n, line in enumerate(sentences(250))
    ]
    return [*found[:-1], found[-1] | {"remark": {"body": ["Seen twice"]}}]


def notices(finished):
    return " ".join(finished.stderr.split())


@pytest.mark.parametrize(
    ("task", "named"),
    [("causal", "fields 'summary', 'notes' hold"), ("seq2seq", "field 'notes' holds"), ("own.py:Own", "'notes'")],
)
def test_unused_fields_are_named_even_from_the_cache(kiln, task, named):
    write_lines(kiln.folder / "rows.jsonl", map(json.dumps, rows()))
    (kiln.folder / "own.py").write_text(OWN_TASK)
    for _ in range(2):
        told = notices(kiln.here("prepare", task, "rows.jsonl", "--tokenizer", "bytes"))
        assert named in told and "'remark'" in told and "text that is not used" in told
        assert not any(f"'{name}'" in told for name in ("id", "url", "text"))
        assert ("'summary'" in told) == (task == "causal")


@pytest.mark.parametrize("extra", [{}, {"notes": "Ask Ann about it"}])
def test_a_tagger_names_only_fields_that_the_file_has(kiln, extra):
    tagged = [{"tokens": ["Ann", word], "tags": ["B-PER", "O"]} | extra for word in " ".join(sentences(20)).split()]
    write_lines(kiln.folder / "tagged rows.jsonl", map(json.dumps, tagged))
    told = notices(kiln.here("prepare", "tag", "tagged rows.jsonl", "--tokenizer", "bytes"))
    assert told.count("text that is not used") == told.count("'notes'") == len(extra)


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("classify", {"text": "A b.", "label": "good"}),
        ("seq2seq", {"source": "A b.", "target": "C d."}),
        ("tag", {"tokens": ["Ann", "ran"], "tags": ["B-PER", "O"]}),
        ("embed", {"queries": ["Who ran?"], "passage": "Ann ran.", "negatives": []}),
    ],
)
def test_records_shows_what_a_task_reads_and_what_it_does_not(kiln, task, expected):
    row = {"query": "Who ran?", "passage": "Ann ran."} if task == "embed" else expected
    write_lines(kiln.folder / "rows.jsonl", [json.dumps(row | {"notes": "Ask Ann about it"})])
    ran = kiln.here("records", "rows.jsonl", "--task", task)
    assert json.loads(ran.stdout) == expected and "'notes'" in notices(ran)


def test_the_columns_that_parquet_leaves_packed_are_named(kiln):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.Table.from_pylist(rows()), kiln.folder / "rows.parquet")
    assert "'summary', 'notes' hold text" in notices(kiln.here("records", "rows.parquet"))


@pytest.mark.parametrize("read", [dict, str, json.dumps, lambda row: {**row}, lambda row: list(row.values())])
def test_code_that_takes_a_whole_row_uses_every_field(read):
    fields = WatchedFields()
    row = fields.watch({"a": "some text", "b": "more text"})
    assert row["a"] == "some text" and fields.unused() == ["b"]
    read(row)
    assert fields.unused() == []


def test_what_a_tokenizer_leaves_out_is_named_if_the_data_has_it(kiln, reference):
    tokenizer = Tokenizer.from_file(str(reference / "model/tokenizer.json"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
    tokenizer.save(str(kiln.folder / "lossy.json"))

    def told(ending, name):
        write_lines(kiln.folder / "rows.jsonl", [json.dumps({"source": x, "target": x + ending}) for x in sentences(9)])
        return notices(kiln.here("prepare", "seq2seq", "rows.jsonl", "--tokenizer", name))

    assert "line breaks, U+200D zero width joiner." in told("\na\u200db", "lossy.json")
    assert "leaves" not in told(" A b", "lossy.json") + told("\na\u200db", "bytes")


def test_spelt_end_tokens_are_named_and_can_part_documents(kiln):
    stories = [f"Story {number}.\n\nThe end." for number in range(20)]
    (kiln.folder / "stories.txt").write_text("\n<|endoftext|>\n".join(stories), encoding="utf-8")
    command = ["prepare", "causal", "stories.txt", "--tokenizer", "bytes"]
    assert "give --data.documents endoftext" in kiln.here(*command).stderr
    assert "endoftext" not in kiln.here(*command, "--data.documents", "endoftext").stderr
    assert [row["text"] for row in kiln.here("records", "stories.txt", "--data.documents", "endoftext").rows] == stories
