"""The layouts of data that `train embed` reads, and those that it sends elsewhere."""

import math

import pytest
from support import sentences, write_lines

import lmkiln
from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.corpus import Corpus
from lmkiln.tasks.embed.plain_text import passages_in, queries_for
from lmkiln.tasks.embed.reader import PairRecords, TextPair
from lmkiln.util.events import Reporter

Q = "who sleeps in the day?"
P = "The owl sleeps in the day."
N = "The hen wakes at first light."


def read(path, label=None, **options):
    """Returns each pair's texts, with any score, or why it is dropped. It also returns the notices."""
    events = []
    records = PairRecords(Corpus.find([str(path)], ReadOptions(**options), Reporter(events.append)), label, 128)
    found = []
    for record in records:
        score = math.nan if record.dropped else TextPair.of(record).score
        found.append(record.dropped or (record.texts if math.isnan(score) else (*record.texts, score)))
    return found, " ".join(event["text"] for event in events if event["kind"] == "notice")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"passage_id": 3, "passage": P, "question": f" {Q}\n"}, [(Q, P)]),
        ({"Anchor": Q, "Positive": P, "Negative": N}, [(Q, P, N)]),
        ({"query": Q, "answer": P, "negative_1": N, "negative_2": ""}, [(Q, P, N)]),
        ({"query": Q, "pos": [P, N], "neg": [], "pos_scores": [1, 2]}, [(Q, P), (Q, N)]),
        (
            {"question": Q, "positive_ctxs": [{"title": "Owl", "text": P}], "negative_ctxs": [{"text": N}]},
            [(Q, f"Owl {P}", N)],
        ),
        ({"query": Q, "pos": P, "neg": [N] * 20}, [(Q, P, *[N] * 8)]),
        ({"sentence1": Q, "sentence2": P, "score": "3,5"}, [(Q, P, 3.5)]),
        ({"question1": Q, "question2": P, "is_duplicate": False}, [(Q, P, 0.0)]),
        ({"sentence1": Q, "sentence2": P, "score": None}, ["unlabelled"]),
        ({"heading": Q, "body": P, "year": 2020}, [(Q, P)]),
        ({"query": Q, "positive": " "}, ["empty"]),
    ],
)
def test_usual_layouts_need_no_options(tmp_path, write_rows, row, expected):
    assert read(write_rows(tmp_path / "data.jsonl", [row]))[0] == expected


def test_columns_can_be_named_and_unread_text_is_noticed(tmp_path, write_rows):
    data = write_rows(tmp_path / "data.jsonl", [{"a": Q, "b": P, "c": N, "stars": 4}])
    assert read(data, column="a,b,c")[0] == [(Q, P, N)]
    assert read(data, "stars", column="a,b") == ([(Q, P, 4.0)], "These columns are not read: 'c'. See --data.column.")
    assert read(write_lines(tmp_path / "bare.tsv", [f"{Q}\t{P}\t{N}"] * 3), column="1,2,3")[0] == [(Q, P, N)] * 3
    with pytest.raises(lmkiln.InputError, match=r"no columns plainly hold queries[\s\S]*--data.column"):
        read(data)


def test_a_score_that_is_no_number_is_placed(tmp_path):
    data = write_lines(tmp_path / "data.csv", ["text1,text2,score", f"{Q},{P},1", f"{Q},{N},high"])
    with pytest.raises(lmkiln.InputError, match="line 3: 'score' holds high"):
        read(data)
    assert read(data, skip_damaged=True)[0] == [(Q, P, 1.0), "damaged"]
    assert read(data, "none")[0] == [(Q, P), (Q, N)]


@pytest.mark.parametrize(
    "text", [" ".join(sentences(200)), "Title\n\n" + "\n\n".join([P * 9] * 7), "睡眠很重要。" * 99, "x" * 9999]
)
def test_passages_lose_no_text_and_hold_their_queries(text):
    passages = list(passages_in(text, 128))
    assert len(passages) > 1 and "".join("".join(passages).split()) == "".join(text.split())
    for passage in passages:
        assert passage[-1] in ".。x" and 1 <= len(queries_for(passage)) <= 4
        assert all(
            query in " ".join(passage.split()) and len(query) < len(passage) / 2 for query in queries_for(passage)
        )


@pytest.mark.parametrize(
    ("task", "row", "named"),
    [
        ("embed", {"text": P, "label": "bird"}, "train classify"),
        ("embed", {"premise": P, "hypothesis": N, "label": 2}, "train classify"),
        ("embed", {"instruction": Q, "output": P}, "train chat"),
        ("embed", {"messages": [{"role": "user", "content": Q}, {"role": "assistant", "content": P}]}, "train chat"),
        ("chat", {"query": Q, "positive": P, "negative": N}, "train embed"),
        ("seq2seq", {"anchor": Q, "positive": P}, "train embed"),
        ("classify", {"question": Q, "passage": P}, "train embed"),
        ("causal", {"question": Q, "passage": P}, "train embed"),
    ],
)
def test_another_tasks_data_is_sent_there(tmp_path, write_rows, task, row, named):
    with pytest.raises(lmkiln.InputError, match=named) as caught:
        lmkiln.prepare(task, write_rows(tmp_path / "data.jsonl", [row] * 3), tokenizer="bytes", launcher="inline")
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([[{"query": Q, "passage": P}]], "has too few usable pairs"),
        ([[{"query": Q, "passage": P, "score": 1}] * 3], "the same score"),
        ([[{"query": Q, "passage": P, "score": 1}], [{"query": Q, "passage": N}]], "Only one of"),
    ],
)
def test_data_that_can_teach_nothing_is_refused(tmp_path, write_rows, files, message):
    paths = [write_rows(tmp_path / f"{number}.jsonl", rows) for number, rows in enumerate(files)]
    with pytest.raises(lmkiln.InputError, match=message):
        lmkiln.prepare("embed", *paths, tokenizer="bytes", launcher="inline")
