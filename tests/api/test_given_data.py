"""Lists, frames, series and data sets go wherever a file does, with the same result."""

import csv
import shutil

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import TINY_OPTIONS, read_json, sentences, toy_pairs, train_here, weights, write_lines

import lmkiln

TEXTS = sentences(60)
COLUMNS = {"text": TEXTS, "label": ["night" if "night" in text else "day" for text in TEXTS]}
TABLES = {
    "dict": lambda columns: columns,
    "rows": lambda columns: pd.DataFrame(columns).to_dict("records"),
    "pandas": lambda columns: pd.DataFrame(columns, index=range(1000, 1000 - len(columns["text"]), -1)),
    "polars": pl.DataFrame,
    "lazy": pl.LazyFrame,
    "arrow": pa.table,
    "data set": datasets.Dataset.from_dict,
    "formatted data set": lambda columns: datasets.Dataset.from_dict(columns).with_format("pandas"),
    "streamed data set": lambda columns: datasets.Dataset.from_dict(columns).to_iterable_dataset(),
}
LISTS = {
    "list": list,
    "generator": iter,
    "array": lambda texts: np.array(texts, object),
    "pandas": lambda texts: pd.Series(texts, dtype="string"),
    "polars": pl.Series,
    "arrow": pa.array,
    "column": lambda texts: datasets.Dataset.from_dict({"a": texts})["a"],
}


@pytest.fixture
def table_file(tmp_path):
    pd.DataFrame(COLUMNS).to_csv(tmp_path / "rows.csv", index=False)
    return tmp_path / "rows.csv"


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_is_read_as_its_file_is(classifier, table_file, kind):
    table = TABLES[kind](COLUMNS)
    assert list(lmkiln.records(table, task="classify")) == list(lmkiln.records(table_file, task="classify"))
    assert lmkiln.evaluate(classifier, table) == lmkiln.evaluate(classifier, table_file)
    with_a_gap = TABLES[kind]({"text": [TEXTS[0], None, *TEXTS[1:4]], "id": list(range(5))})
    assert lmkiln.predict(classifier, with_a_gap) == [COLUMNS["label"][0], None, *COLUMNS["label"][1:4]]


@pytest.mark.parametrize("kind", LISTS)
def test_a_series_is_read_as_a_list_is(classifier, reference, kind):
    texts = [TEXTS[0], None, TEXTS[1]]
    assert lmkiln.predict(classifier, LISTS[kind](texts)) == [COLUMNS["label"][0], None, COLUMNS["label"][1]]
    assert [each["text"] for each in lmkiln.records(LISTS[kind](TEXTS))] == TEXTS
    options = {"greedy": True, "max_new_tokens": 3}
    assert lmkiln.generate(reference, LISTS[kind](texts), **options) == lmkiln.generate(reference, texts, **options)
    assert lmkiln.score(hypotheses=LISTS[kind](TEXTS), references=LISTS[kind](TEXTS))["bleu"] == pytest.approx(100)


def test_a_slice_of_a_data_set_gets_a_result_for_each_row(classifier, reference, tmp_path):
    data = datasets.Dataset.from_dict(COLUMNS)
    assert lmkiln.predict(classifier, data[:5]) == COLUMNS["label"][:5]
    assert len(lmkiln.generate(reference, data[:5], max_new_tokens=2)) == 5
    assert np.array_equal(lmkiln.embed(classifier, data[:5]), lmkiln.embed(classifier, TEXTS[:5]))
    assert lmkiln.predict(classifier, pd.DataFrame({"text": []})) == []
    lmkiln.predict(classifier, data[:5], output=tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8") as file:
        assert [row["predicted_label"] for row in csv.DictReader(file)] == COLUMNS["label"][:5]


def test_a_run_from_memory_is_the_files_run_and_needs_nothing_else_to_go_on(kiln, table_file, monkeypatch):
    monkeypatch.setenv("LMKILN_CACHE", str(kiln.use_own_cache()))
    options = {**TINY_OPTIONS, "budget": "4steps"}
    from_file = train_here("classify", table_file, **options, out=kiln.folder / "file")
    run = train_here("classify", pd.DataFrame(COLUMNS), **options, out=kiln.folder / "old/run")
    assert weights(run) == weights(from_file)

    before = sorted(run.iterdir())
    assert train_here("classify", pl.DataFrame(COLUMNS), **options, out=run) == run
    with pytest.raises(lmkiln.InputError, match="data has changed"):
        train_here("classify", pd.DataFrame(COLUMNS)[:50], **options, out=run)
    assert sorted(run.iterdir()) == before

    lmkiln.cache("clear")
    moved = shutil.move(run, kiln.folder / "moved")
    kiln("resume", moved, "--budget", "8steps")
    kiln.here("resume", from_file, "--budget", "8steps")
    assert weights(moved) == weights(from_file)


def test_a_dict_of_splits_gives_validation_data_and_names_of_classes(tmp_path):
    data = datasets.Dataset.from_dict(COLUMNS).class_encode_column("label")
    splits = datasets.DatasetDict(train=data.select(range(50)), validation=data.select(range(50, 60)))
    run = train_here("classify", splits, **TINY_OPTIONS, budget="2steps", out=tmp_path / "run")
    assert set(read_json(run / "model/config.json")["label2id"]) == {"day", "night"}
    assert read_json(run / "summary.json")["valid_examples"] == 10
    with pytest.raises(lmkiln.InputError, match=r"as in data\['train'\]"):
        lmkiln.evaluate(run, splits)


def test_sides_of_pairs_and_tuples_can_be_lists(tmp_path, translator):
    pairs = toy_pairs(40, seed=3)
    sides = {"source": pairs["en"], "target": pd.Series(pairs["de"])}
    assert lmkiln.evaluate(translator, **sides, target_language="de")["examples"] == 40
    assert lmkiln.prepare("seq2seq", **sides, launcher="inline")["ledger"]["read"] == 40
    tuples = list(zip(*COLUMNS.values(), strict=True))
    assert list(lmkiln.records(tuples, task="classify")) == list(lmkiln.records(COLUMNS, task="classify"))
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    assert list(lmkiln.records([chat, chat])) == [{"messages": chat}] * 2


def test_references_come_as_files_do_or_with_each_hypothesis(tmp_path):
    first, second, third = (toy_pairs(5, seed)["en"] for seed in range(3))
    files = [write_lines(tmp_path / str(number), lines) for number, lines in enumerate([first, second, third])]
    wanted = lmkiln.score(hypotheses=files[0], references=files[1:])
    for references in ([second, third], list(zip(second, third, strict=True)), files[1:], [files[1], third]):
        assert lmkiln.score(hypotheses=first, references=references) == wanted
    assert lmkiln.score(hypotheses=["yes", "no"], references=["yes", "no"])["chrf"] == pytest.approx(100)
    with pytest.raises(lmkiln.InputError, match="not clear which"):
        lmkiln.score(hypotheses=first[:2], references=[second[:2], third[:2]])
    with pytest.raises(lmkiln.InputError, match="unequal"):
        lmkiln.score(hypotheses=first, references=second[:4])


def test_a_list_of_paths_stays_a_list_of_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "my books/one two", ["First."])
    write_lines(tmp_path / "b.txt", ["Second."])
    for paths in (["my books", "b.txt"], ["my b*", tmp_path / "b.txt"], map(str, ["my books/one two", "b.txt"])):
        assert [each["text"] for each in lmkiln.records(paths)] == ["First.\n", "Second.\n"]
    for paths in (["boks"], ["my bookz", "b.txt"], ["a file.txt"], ["data/train"]):
        with pytest.raises(lmkiln.InputError, match="does not exist"):
            list(lmkiln.records(paths))
    for texts in (["b.txt", "A cat.", "See a.com or b/c"], ["東京は大きい"], [f"name{n}" for n in range(30)]):
        assert [each["text"] for each in lmkiln.records(texts)] == texts


@pytest.mark.parametrize(
    ("data", "told"),
    [
        ({"text": "One text", "label": "day"}, "a list for each column"),
        ({"text": TEXTS, "label": ["day"]}, "all of one length"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "Several columns are called 'text'"),
        ([1.5, 2.5], "text"),
        (7, "not data"),
    ],
)
def test_what_is_not_data_is_refused(classifier, data, told):
    for function in (lmkiln.predict, lmkiln.evaluate):
        with pytest.raises(lmkiln.InputError, match=told):
            function(classifier, data)
