"""Which columns hold the texts and the label."""

import pytest
from support import write_lines

import lmkiln
from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.corpus import Corpus
from lmkiln.tasks.classify.label_columns import LabelChoice
from lmkiln.tasks.classify.reader import LabelledRecords
from lmkiln.util.events import Reporter


def read(file, label=None, **options):
    records = LabelledRecords(Corpus.find([str(file)], ReadOptions(**options), Reporter()), LabelChoice(label))
    return [(*record.texts, record.label) for record in records if not record.dropped]


@pytest.mark.parametrize(
    ("name", "lines", "options", "first"),
    [
        (
            "a.csv",
            ["id,review,stars", "7,a very fine film,5", "8,not good at all,1"],
            {"label": "stars"},
            ("a very fine film", "5"),
        ),
        ("a.csv", ["Text;Mood", "so nice;NA", "so dull;007"], {}, ("so nice", "NA")),
        ("a.tsv", ["premise\thypothesis\tlabel", '"One\ttwo"s\tyes', "a\tb\tno"], {}, ('"One', 'two"s', "yes")),
        ("a.csv", ["q,a,y", "why,because,1", "how,so,0"], {"column": ["a", "q"]}, ("because", "why", "1")),
        ("a.jsonl", ['{"text": "yes", "label": true}', '{"text": "no", "label": false}'], {}, ("yes", "true")),
        (
            "cola.tsv",
            ["gj04\t1\t\tThe cat sat.", "gj04\t0\t*\tSat cat the."],
            {"column": "4", "label": "2"},
            ("The cat sat.", "1"),
        ),
    ],
)
def test_columns_are_found(tmp_path, name, lines, options, first):
    records = read(write_lines(tmp_path / name, lines), **options)
    assert len(records) == 2 and records[0] == first


@pytest.mark.parametrize(
    ("name", "lines", "told"),
    [
        ("a.csv", ["text,stars,price", "good,5,3", "bad,1,4"], "--data.label"),
        (
            "a.csv",
            ["title,body,label", "a fine old film,it was very good,1", "a dull new one,it was not so,0"],
            "FIRST,SECOND",
        ),
        ("a.csv", ["text,label", "good,1", "fine,1"], "nothing to learn"),
        (
            "a.csv",
            ["text,score", "a,1.5", "b,2.5", "c,3.5", "d,high"],
            "'high' in .*a.csv, line 5 is not a plain number",
        ),
        ("a.jsonl", ['{"text": "a", "label": [[1, 2]]}'], "line 1: 'label' holds"),
        ("a.txt", ["just some text"], "not a table"),
    ],
)
def test_what_is_unclear_is_refused_with_the_fix(tmp_path, name, lines, told):
    with pytest.raises(lmkiln.InputError, match=told):
        lmkiln.prepare("classify", write_lines(tmp_path / name, lines))


def test_labels_that_look_like_slips_are_pointed_out(tmp_path, capsys):
    lmkiln.prepare("classify", write_lines(tmp_path / "a.csv", ["text,label", "a,pos", "b,Pos.", "c,neg"]))
    assert "'Pos.' and 'pos' are alike" in capsys.readouterr().err


def test_a_validation_label_that_training_lacks_is_refused(tmp_path):
    train = write_lines(tmp_path / "train.csv", ["text,label", "good,positive", "bad,negative"])
    valid = write_lines(tmp_path / "valid.csv", ["text,label", "fine,postive"])
    with pytest.raises(lmkiln.InputError, match="Did you mean positive"):
        lmkiln.prepare("classify", train, valid=valid)


def test_the_ledger_balances_and_repeats_stay_on_one_side(tmp_path):
    rows = [f"text number {number % 200},{number % 2}" for number in range(400)]
    file = write_lines(tmp_path / "a.csv", ["text,label", *rows, "no label,", ",1"])
    ledger = lmkiln.prepare("classify", file)["ledger"]
    assert ledger["dropped"] == {"unlabelled": 1, "empty": 1} and ledger["kept"] + ledger["held_out"] == 400
    assert 0 < ledger["held_out"] < 80 and ledger["held_out"] % 2 == 0
    assert lmkiln.prepare("classify", file, clean={"duplicates": "exact"})["ledger"]["dropped"]["duplicate"] == 200


@pytest.mark.parametrize(("task", "count", "texts"), [("SST-2", 872, 1), ("MRPC", 408, 2), ("STS-B", 1500, 2)])
def test_glue_reads_as_it_is(public_data, task, count, texts):
    records = read(public_data / "glue" / task / "dev.tsv")
    assert len(records) == count and {len(record) for record in records} == {texts + 1}
    assert all(0 <= float(record[-1]) <= 5 for record in records)
