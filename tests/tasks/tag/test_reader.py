"""Every layout of the same tagged text reads alike."""

import csv
import io
import json

import pytest

import lmkiln
from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.corpus import Corpus
from lmkiln.tasks.tag.reader import TaggedRecords
from lmkiln.tasks.tag.tags import entities_of
from lmkiln.util.events import Reporter

WORDS = [["#", "Ada", "King", "saw", '"', "Rome", "."], ["Tom", "Ann", "met", "😀", "in", "New", "York", "City"]]
BIO = [["O", "B-PER", "I-PER", "O", "O", "B-LOC", "O"], ["B-PER", "B-PER", "O", "O", "O", "B-LOC", "I-LOC", "I-LOC"]]
IOB1 = [["O", "I-PER", "I-PER", "O", "O", "I-LOC", "O"], ["I-PER", "B-PER", "O", "O", "O", "I-LOC", "I-LOC", "I-LOC"]]
BIOES = [["O", "B-PER", "E-PER", "O", "O", "S-LOC", "O"], ["S-PER", "S-PER", "O", "O", "O", "B-LOC", "I-LOC", "E-LOC"]]
BILOU = [[tag.replace("E-", "L-").replace("S-", "U-") for tag in tags] for tags in BIOES]
ENTITIES = [[("Ada King", "PER"), ("Rome", "LOC")], [("Tom", "PER"), ("Ann", "PER"), ("New York City", "LOC")]]
TEXTS = list(map(" ".join, WORDS))
NAMES = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def columns(line, tags=BIO, before="", between="\n"):
    sentences = [
        before + "".join(line.format(n=n + 1, word=word, tag=its[n]) + "\n" for n, word in enumerate(words))
        for words, its in zip(WORDS, tags, strict=True)
    ]
    return between.join(sentences)


def spans(form, in_utf16=False):
    """Yields each text with its spans, as `form(start, end, label, text)` writes them."""
    for text, entities in zip(TEXTS, ENTITIES, strict=True):
        starts = [text.index(name) for name, _ in entities]
        if in_utf16:
            starts = [len(text[:start].encode("utf-16-le")) // 2 for start in starts]
        yield text, [form(at, at + len(name), kind, name) for at, (name, kind) in zip(starts, entities, strict=True)]


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(header, rows):
    page = io.StringIO()
    csv.writer(page).writerows([header, *rows])
    return page.getvalue()


def studio(start, end, label, text):
    return {"start": start, "end": end, "text": text, "labels": [label]}


def studio_task(text, values):
    results = [{"type": "labels", "value": value} for value in values] + [{"type": "relation", "from_id": "a"}]
    return {
        "id": 1,
        "data": {"text": text},
        "annotations": [{"result": results}, {"was_cancelled": True, "result": []}],
    }


def like_numpy(items):
    return "[" + " ".join(map(repr, items)) + "]"


PAIRS = list(zip(WORDS, BIO, strict=True))
FILES = {
    "tabs.conll": columns("{word}\t{tag}", between="\t\n"),
    "iob1.txt": "-DOCSTART- -X- -X- O\n\n" + columns("{word} NN I-NP {tag}", IOB1),
    "bioes.tsv": columns("{word}\t{tag}", BIOES),
    "bilou.bio": columns("{word}   {tag} ", BILOU, between="\n\n\n").rstrip(),
    "windows.txt": "\ufeff" + columns("{word}\t{tag}").replace("\n", "\r\n"),
    "numbered.iob2": columns("{n}\t{word}\t{tag}\t-\t-", before="# sent_id = 1\n# newdoc\n"),
    "tag-first.bio": columns("{tag}\t{word}"),
    "tabs.csv": "tokens\ttags\n" + "".join(f"{words} \t{tags}\n" for words, tags in zip(WORDS, BIO, strict=True)),
    "header.tsv": "word\ttag\n" + columns("{word}\t{tag}"),
    "header.txt": "Token Label\n" + columns("{word} {tag}"),
    "words.csv": table(
        ["Sentence #", "Word", "POS", "Tag"],
        [[f"Sentence: {s}" * (n == 0), w, "X", BIO[s][n]] for s in range(2) for n, w in enumerate(WORDS[s])],
    ),
    "lists.jsonl": json_lines({"id": "a", "tokens": w, "pos_tags": ["X"] * len(w), "ner_tags": t} for w, t in PAIRS),
    "numbers.jsonl": json_lines({"tokens": w, "tags": list(map(NAMES.index, t))} for w, t in PAIRS),
    "python.csv": table(["tokens", "tags"], PAIRS),
    "numpy.csv": table(["tokens", "tags"], [map(like_numpy, pair) for pair in PAIRS]),
    "spaced.csv": table(["sentence", "labels"], [map(" ".join, pair) for pair in PAIRS]),
    "doccano.jsonl": json_lines({"text": text, "label": found} for text, found in spans(lambda *x: x[:3])),
    "relations.jsonl": json_lines(
        {"text": text, "entities": found, "relations": []}
        for text, found in spans(lambda s, e, label, _: {"label": label, "start_offset": s, "end_offset": e})
    ),
    "prodigy.jsonl": json_lines(
        {"text": text, "tokens": [{"text": "a", "start": 0, "end": 1}], "spans": found, "answer": "accept"}
        for text, found in spans(lambda s, e, label, _: {"start": s, "end": e, "label": label})
    ),
    "studio.json": json.dumps([studio_task(*each) for each in spans(studio)], indent=2),
    "browser.json": json.dumps([{"text": text, "label": found} for text, found in spans(studio, in_utf16=True)]),
    "studio.csv": table(["id", "label", "text"], [[1, json.dumps(found), text] for text, found in spans(studio)]),
}


def read(tmp_path, name, content, label=None, numbered=NAMES, notices=None, **options):
    if content is not None:
        (tmp_path / name).write_bytes(content.encode())
    reporter = Reporter(lambda event: notices is None or notices.append(event.get("text", "")))
    corpus = Corpus.find([str(tmp_path / name)], ReadOptions(**options), reporter)
    return list(TaggedRecords(corpus, label, numbered))


def entities(record):
    text, offsets = record.fields["words"]
    return [(text[offsets[a, 0] : offsets[b - 1, 1]], kind) for kind, a, b in entities_of(record.fields["tags"])]


@pytest.mark.parametrize("name", FILES)
def test_each_layout_gives_the_same_words_and_entities(tmp_path, name):
    records = read(tmp_path, name, FILES[name])
    assert list(map(entities, records)) == ENTITIES
    assert [[text[a:b] for a, b in offsets] for text, offsets in (x.fields["words"] for x in records)] == WORDS


def test_parquet_from_datasets_names_its_own_numbers(tmp_path):
    import datasets

    rows = {"tokens": WORDS, "ner_tags": [list(map(NAMES.index, tags)) for tags in BIO]}
    data = datasets.Dataset.from_dict(rows).cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=NAMES)))
    data.to_parquet(tmp_path / "a.parquet")
    assert list(map(entities, read(tmp_path, "a.parquet", None, numbered=()))) == ENTITIES


def test_conllu_gives_parts_of_speech_of_its_real_words(tmp_path):
    words = [("1-2", "du", "_", "_"), ("1", "de", "ADP", "P"), ("2", "le", "DET", "D"), ("2.1", "x", "X", "X")]
    lines = ["# text = du 10 000", *("\t".join([n, w, "_", u, x, *"_____"]) for n, w, u, x in words)]
    content = "\n".join([*lines, "3\t10 000\t_\tNUM\tN\t_\t_\t_\t_\t_", "", ""])
    (record,) = read(tmp_path, "a.conllu", content)
    assert (record.texts, record.fields["tags"]) == (("de le 10 000",), ["ADP", "DET", "NUM"])
    assert read(tmp_path, "a.conllu", content, "xpos")[0].fields["tags"] == ["P", "D", "N"]


def test_what_spans_lose_is_told(tmp_path):
    rows = [{"text": "New York Times", "spans": [[0, 8, "LOC"], [0, 14, "ORG"]]}, {"text": "no spans"}]
    rows += [{"text": "a Romans ", "spans": [[1, 7, "LOC"]]}, {"text": "bad", "spans": [], "answer": "reject"}]
    notices = []
    records = read(tmp_path, "a.jsonl", json_lines(rows), notices=notices)
    assert list(map(entities, records[:3])) == [[("New York Times", "ORG")], [], [("Roman", "LOC")]]
    assert records[3].dropped == "not_accepted"
    assert "line 1: spans overlap" in "".join(notices) and "line 3: a span begins or ends inside" in "".join(notices)


def test_a_file_with_no_blank_lines_is_read_in_parts_that_keep_entities_whole(tmp_path):
    records = read(tmp_path, "a.conll", "a\tO\nNew\tB-LOC\nYork\tI-LOC\n" * 8000)
    assert len(records) == 3
    assert [each for record in records for each in entities(record)] == [("New York", "LOC")] * 8000


@pytest.mark.parametrize(
    ("name", "last", "message"),
    [
        ("tabs.conll", "\nalone\n", "line 18: the line has 1 of the file's 2 columns"),
        ("lists.jsonl", '{"tokens": ["a", "b"], "ner_tags": ["O"]}', "line 3: there are 2 words, but 1 tags"),
        ("lists.jsonl", '{"tokens": ["\\ud800"], "ner_tags": ["O"]}', "not valid Unicode"),
        ("numbers.jsonl", '{"tokens": ["a"], "tags": [-1]}', "the tag -1 has no name"),
        ("doccano.jsonl", '{"text": "abc", "label": [[1, 9, "X"]]}', "from 1 to 9 is not within the 3 characters"),
        ("doccano.jsonl", '{"text": "abc", "label": ["X"]}', "X is no span"),
        ("doccano.jsonl", json.dumps({"text": "a bc", "label": [studio(1, 3, "X", "bc")]}), "should be 'bc'"),
    ],
)
def test_a_faulty_record_is_refused_with_its_line_or_skipped(tmp_path, name, last, message):
    with pytest.raises(lmkiln.InputError, match=message):
        read(tmp_path, name, FILES[name] + last)
    assert [record.dropped for record in read(tmp_path, name, None, skip_damaged=True)] == [None, None, "damaged"]


def prepare(tmp_path, task, name, content, **options):
    (tmp_path / name).write_bytes(content.encode())
    return lmkiln.prepare(task, tmp_path / name, tokenizer="bytes", launcher="inline", **options)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", FILES["numbers.jsonl"], "--data.tags O,B-PER"),
        ("b.conll", "a 0\nb 1\n", "--data.tags O,B-PER"),
        ("c.conll", FILES["tabs.conll"] + "\nParis\tLOC\n", "line 18: the tag 'LOC' is neither O nor"),
        ("d.conll", "a O\nb O\n", "Every word has the tag 'O'"),
        ("e.txt", "It was a dark night.\nThe rain fell in torrents, except at times.\n", "`lmkiln train causal`"),
        ("f.csv", "text,label\nA fine film it is,good\nA dull film it is,bad\n", "`lmkiln train classify`"),
        ("g.jsonl", '{"messages": [{"role": "user", "content": "Hi"}]}\n', "`lmkiln train chat`"),
    ],
    ids=lambda value: value[:8],
)
def test_data_that_cannot_teach_tags_is_refused(tmp_path, name, content, message):
    with pytest.raises(lmkiln.InputError, match=message):
        prepare(tmp_path, "tag", name, content)


@pytest.mark.parametrize("task", ["causal", "classify", "chat", "seq2seq"])
@pytest.mark.parametrize("name", ["tabs.conll", "bioes.tsv", "words.csv", "lists.jsonl", "studio.json"])
def test_other_tasks_point_here(tmp_path, task, name):
    with pytest.raises(lmkiln.InputError, match="is data for `lmkiln train tag`") as caught:
        prepare(tmp_path, task, name, FILES[name])
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize(
    ("task", "name", "options"),
    [("masked", "doccano.jsonl", {}), ("causal", "tabs.conll", {"data.format": "text"}), ("classify", "a.tsv", {})],
)
def test_other_tasks_still_take_what_they_can_use(tmp_path, task, name, options):
    graded_words = "text\tlabel\n" + "".join(f"w{n}\t{'BOE'[n % 3]}\n" for n in range(40))
    assert prepare(tmp_path, task, name, FILES.get(name, graded_words), **options)["tokens"] > 40
