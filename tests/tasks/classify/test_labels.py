"""What a column's cells are taken for: classes, lists of them, scores, or no label."""

import json

import pyarrow
import pyarrow.parquet
import pytest
from support import write_lines

import lmkiln
from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.corpus import Corpus
from lmkiln.tasks.classify.base_labels import matched_with_base, matched_with_model
from lmkiln.tasks.classify.label_columns import LabelChoice
from lmkiln.tasks.classify.label_survey import LabelSurvey
from lmkiln.tasks.classify.labels import Labels
from lmkiln.tasks.classify.reader import LabelledRecords
from lmkiln.util.events import Reporter


class Notices(Reporter):
    text = ""

    def notice(self, text):
        self.text += text + "\n"


def survey(cells, columns=("label",), kind=None, unlabelled=None):
    """Returns the labels, what each cell is read as, and the notices."""
    notices = Notices()
    labels = LabelSurvey(dict.fromkeys(cells, 1), columns, kind, notices, str, lambda: cells).labels(unlabelled)
    return labels, [named(labels, cell) for cell in cells], notices.text


def named(labels, cell):
    value = labels.value(cell, str)
    if value is None or not labels.classes:
        return value
    return {labels.classes[number] for number in value} if labels.is_multi else labels.classes[value]


def of_file(file, asked=None, kind=None):
    records = LabelledRecords(Corpus.find([str(file)], ReadOptions(), Reporter()), LabelChoice(asked, kind == "multi"))
    return survey(list(records.cells()), records.first.labels, kind)


@pytest.mark.parametrize(
    ("values", "column", "classes"),
    [
        (["pos", "neg"], "label", ("neg", "pos")),
        (["1.0", "0.0", "1"], "label", ("0", "1")),
        (list(map(str, range(77))), "label", tuple(map(str, range(77)))),
        (["1", "2", "3"], "score", ()),
        (["0.25", "3"], "label", ()),
        (["caf\xe9", "cafe\u0301", "x"], "label", ("caf\xe9", "x")),
        (["0,5", "2,25", "3"], "label", ()),
        (["3,8", "2,2", "8", "3"], "label", ()),
        (["4,5", "5", "3,5", "4"], "label", ()),
        (["4,5", "5", "3,1", "NA"], "score", ()),
        ([str(number**2) for number in range(30)], "price", ()),
        (["True", "TRUE", "true", "False"], "label", ("False", "true")),
        (["+1", "1", "-1"], "label", ("-1", "1")),
        (["good", "very good", "bad", "very bad"], "label", ("bad", "good", "very bad", "very good")),
        (["Toys, Games", "Books", "Sci/Tech"], "label", ("Books", "Sci/Tech", "Toys, Games")),
        (["sport|golf", "sport|polo", "art|jazz"], "label", ("art|jazz", "sport|golf", "sport|polo")),
        (["[0, 5]", "(5, 9]"], "label", ("(5, 9]", "[0, 5]")),
        (["[ham]", "[spam]"], "label", ("[ham]", "[spam]")),
        (['["a"]', '["b"]'], "label", ("a", "b")),
        (["[0, 1, 0]", "[1, 0, 0]"], "label", ("0", "1", "2")),
    ],
)
def test_one_class_is_told_from_a_score_and_from_a_list(values, column, classes):
    labels, _, _ = survey(values, [column])
    assert labels.classes == classes and not labels.is_multi


@pytest.mark.parametrize(
    "cells",
    [
        ['["0"]', '["0", "2"]', '["1", "2"]', '["2"]'],
        ["[0]", "[0, 2]", "[1,2]", "[2.0]"],
        ["['0']", "['0', '2']", "['1' '2']", "[np.str_('2')]"],
        ["('0',)", "{0,2}", 'c("1", "2")', "2"],
        ["0", "0,2", "1,2", "2"],
        ["0", "0, 2", "1, 2,", "2"],
        ["0", "0;2", "2;1", "2"],
        ["0", "0|2", "1|2|1", "2"],
        ["0", "0 2", "1 2", "2"],
        ["[1, 0, 0]", "[1, 0, 1]", "[0, 1, 1]", "[0, 0, 1]"],
        ["[1. 0. 0.]", "[1. 0. 1.]", "[0. 1. 1.]", "[0. 0. 1.]"],
        ["[True, False, False]", "[true, false, true]", "[0.0, 1.0, 1.0]", "[0 0 1]"],
        ["1,0,0", "1,0,1", "0,1,1", "0,0,1"],
    ],
)
def test_every_layout_of_several_labels_gives_the_same(cells):
    expected = [{"0"}, {"0", "2"}, {"1", "2"}, {"2"}]
    assert survey(cells, ["labels"])[1] == expected
    model = Labels(("0", "1", "2"), is_multi=True, takes_ids=True)
    assert [named(matched_with_model(model, cells, Reporter()), cell) for cell in cells] == expected


def test_a_cell_that_could_be_read_two_ways_names_the_option():
    ids = ["27", "4,27", "4", "27,0"]
    with pytest.raises(lmkiln.InputError, match=r"4,27 .* could be a decimal(.|\n)*--data.label-kind multi"):
        survey(ids)
    assert survey(ids, kind="multi")[1] == [{"27"}, {"4", "27"}, {"4"}, {"27", "0"}]
    assert survey(ids, kind="score")[1] == [27, 4.27, 4, 27]
    words = ["loan", "loan,how_long", "how_long"]
    _, read, told = survey(words)
    assert read[1] == {"loan", "how_long"} and "--data.label-kind class" in told
    assert survey(words, kind="class")[1] == words
    assert "--data.label-kind multi" in survey(["Toys, Games", "Books"])[2]
    with pytest.raises(lmkiln.InputError, match="lists of fractions"):
        survey(["[0.2, 0.8]", "[1, 0]"])


def test_classes_are_found_beyond_the_combinations_that_were_counted():
    cells = [f"a{first}|b{second}" for first in range(102) for second in range(100)]
    counted = dict.fromkeys(cells[:10_001], 1)
    labels = LabelSurvey(counted, ["label"], None, Reporter(), str, lambda: cells).labels(None)
    assert labels.is_multi and len(labels.classes) == 202


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        (
            "a.csv",
            ["id,text,loan,rate", "1,one is here,1,0", "2,two is here,1,1", "3,no one here,0,0", "4,a b c,-1,-1"],
        ),
        ("a.csv", ["text;loan;rate", "one;TRUE;FALSE", "two;1,0;1.0", "none;no;no", "unseen;NA;1"]),
        ("a.csv", ["text,loan,rate", "one,x,", "two,X,x", "none,0,", "unseen,,"]),
        ("a.jsonl", [json.dumps({"text": "a", "tags": x}) for x in (["loan"], ["rate", "loan"], [], None)]),
        ("a.jsonl", [json.dumps({"text": "a", "cats": {"loan": a, "rate": b}}) for a, b in ((1, 0), (1, 1), (0, 0))]),
    ],
)
def test_a_column_for_each_label_reads_as_a_list_does(tmp_path, name, lines):
    assert of_file(write_lines(tmp_path / name, lines))[1] == [{"loan"}, {"loan", "rate"}, set()]


def test_columns_of_0_and_1_beside_a_column_of_classes_need_a_word_from_the_user(tmp_path):
    rows = [f"text {n},{'ab'[n % 2]},{n % 2},{n // 2 % 2},1" for n in range(8)]
    file = write_lines(tmp_path / "a.csv", ["text,kind,new,big,seen", *rows])
    with pytest.raises(lmkiln.InputError, match="label-kind multi"):
        of_file(file)
    assert of_file(file, kind="multi")[0].classes == ("new", "big", "seen")
    assert of_file(file, "big,new")[0].classes == ("big", "new")


def test_a_stray_value_in_a_labels_column_is_refused_with_its_line(tmp_path):
    rows = [f"text {n},{n % 2},{'#REF!' if n == 3 else n // 2 % 2},1" for n in range(12)]
    with pytest.raises(lmkiln.InputError, match="line 5: 'big' holds #ref!"):
        of_file(write_lines(tmp_path / "a.csv", ["text,new,big,seen", *rows]), kind="multi")


@pytest.mark.parametrize("others", [["0", "1", "2"], ["pos", "neg"], ["0.5", "2.5"], ["a", "b", "a,b"]])
@pytest.mark.parametrize("none", ["NA", "N/A", "n/a", "#N/A", "nan", "NaN", "NULL", "None", "<NA>", "\\N", "-", "?"])
def test_each_usual_way_of_writing_no_label_is_dropped(others, none):
    labels, read, told = survey([*others, none])
    assert read[-1] is None and labels.classes == survey(others)[0].classes and repr(none) in told


@pytest.mark.parametrize(
    ("cells", "is_dropped", "is_told"),
    [
        (["0", "1", "2", "-1"], True, True),
        (["yes", "no", "-1"], True, True),
        (["0", "1", "unknown"], True, True),
        (["0", "1", "-1"], False, True),
        (["1", "-1"], False, False),
        (["-2", "0", "1", "2", "-1"], False, False),
        (["EU", "AS", "NA"], False, True),
        (["Mild", "Severe", "None"], False, True),
        (["racism", "sexism", "none"], False, True),
        (["+", "-"], False, True),
    ],
)
def test_a_value_that_may_be_a_class_is_judged_by_the_others(cells, is_dropped, is_told):
    _, read, told = survey(cells)
    assert (read[-1] is None) == is_dropped and ("--data.unlabelled" in told) == is_told
    assert survey(cells, unlabelled=[""])[1] == cells
    assert survey(["7", *cells], unlabelled=cells[-1:])[1][-1] is None


def test_a_label_is_the_same_in_any_file_format(tmp_path):
    pyarrow.parquet.write_table(
        pyarrow.table({"text": ["c", "d"], "label": [b"true", b"false"]}), tmp_path / "a.parquet"
    )
    write_lines(tmp_path / "b.csv", ["text,label", "e,TRUE", "f,False"])
    write_lines(tmp_path / "c.jsonl", ['{"text": "a", "label": true}', '{"text": "b", "label": false}'])
    labels, read, _ = of_file(tmp_path)
    assert len(labels.classes) == 2 and read == [labels.classes[1], labels.classes[0]] * 3


@pytest.mark.parametrize(
    ("ours", "base", "classes"),
    [
        (("no", "yes"), ("YES", "NO"), ("YES", "NO")),
        (("0", "1"), ("yes", "no"), ("yes", "no")),
        (("0", "1"), ("LABEL_0", "LABEL_1"), ("0", "1")),
        (("bad", "so so"), ("so_so", "good", "bad"), ("so_so", "good", "bad")),
        (("0", "1"), ("a", "b", "c"), None),
        (("0", "1"), ("1", "2"), None),
        (("maybe", "no", "yes"), ("no", "yes"), None),
    ],
)
def test_labels_are_matched_with_a_base_models_own(ours, base, classes):
    notices = Notices()
    labels = matched_with_base(Labels(ours), base, notices)
    assert labels.classes == (classes or ours) and labels.are_of_base == bool(classes)
    assert ("its head is replaced" in notices.text) == (classes is None)
