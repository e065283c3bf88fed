"""`train tag`, from a file to entities with their offsets."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from servers import MARKUP, page_of, try_on
from support import assert_card_runs, assert_close_runs, assert_same_run, read_json, train_here, write_lines

import lmkiln
from lmkiln.config.plan import Setup
from lmkiln.models.forward.bert import fast_encoder
from lmkiln.tasks.tag.loss import FastTaggerLoss, TaggerLoss
from lmkiln.tasks.tag.metrics import TagScores
from lmkiln.tasks.tag.shifts import ShiftedScores
from lmkiln.tasks.tag.tags import Tags
from lmkiln.tasks.tag.words import Words

PEOPLE = ["Ada Lovelace", "Tom", "Mary Ann Evans", "Zoë"]
PLACES = ["London", "New York", "Rome"]
TAGGING = ["tag", "train.conll", "--model.layers", "1", "--model.width", "64", "--data.length", "24"]
TAGGING += ["--batch-tokens", "256", "--budget", "60steps", "--checkpoint-every", "20steps"]
TAGGING += ["--device", "cpu", "--out", "run"]


def sentence(choices):
    """Returns words with their tags."""

    def named(names, kind):
        return [(word, f"{'I' if n else 'B'}-{kind}") for n, word in enumerate(choices.choice(names).split())]

    def plain(text):
        return [(word, "O") for word in text.split()]

    verb = plain(choices.choice(["lived in", "went to", "never saw"]))
    return [
        *plain("Then"),
        *named(PEOPLE, "PER"),
        *verb,
        *named(PLACES, "LOC"),
        *plain(f"on {choices.randrange(99)} ."),
    ]


def texts(count, seed):
    """Some texts need several windows."""
    choices = random.Random(seed)
    return [[pair for _ in range(choices.choice([1, 1, 5])) for pair in sentence(choices)] for _ in range(count)]


def write_conll(path, tagged):
    return write_lines(path, [line for text in tagged for line in (*map("\t".join, text), "")])


@pytest.fixture(scope="session")
def tagger(made_once):
    def make(kiln):
        write_conll(kiln.folder / "train.conll", texts(300, 1))
        kiln.here("train", *TAGGING)

    return made_once("tagger", make) / "run"


def test_it_learns_and_reports_by_type(tagger):
    summary = read_json(tagger / "summary.json")
    assert summary["valid_f1"] > 0.95
    assert [row[0] for row in summary["sections"][0]["rows"]] == ["LOC", "PER"]
    page = (tagger / "report.html").read_text(encoding="utf-8")
    assert "By type" in page and "|PER]" in page


def test_predict_gives_offsets_in_raw_text_of_any_length(kiln, tagger):
    long = "Then Mary Ann Evans went to New York on 7. " * 200
    write_lines(kiln.folder / "in.txt", ["Then Zoë never saw New York on 12.", "", long])
    short, empty, many = kiln.here("predict", tagger, "--input", "in.txt").stdout.splitlines()
    found = json.loads(short)["entities"]
    assert [tuple(each.values())[:4] for each in found] == [("Zoë", "PER", 5, 8), ("New York", "LOC", 19, 27)]
    assert all(0.5 < each["confidence"] <= 1 for each in found) and not empty
    names = [long[each["start"] : each["end"]] for each in json.loads(many)["entities"]]
    assert names == ["Mary Ann Evans", "New York"] * 200
    write_lines(kiln.folder / "in.csv", ["id,text", "1,Then Zoë never saw New York on 12."])
    assert kiln.here("predict", tagger, "--input", "in.csv").json["entities"][1]["start"] == 19


def test_evaluate_equals_seqeval_on_what_predict_gives(kiln, tagger):
    from seqeval.metrics import classification_report

    # Some right tags are changed, some to a type that the model lacks, so that there are mistakes to count.
    choices = random.Random(0)
    noise = ["O", "B-PER", "I-LOC", "B-ORG"]
    tagged = [[(w, choices.choice(noise) if choices.random() < 0.1 else t) for w, t in x] for x in texts(30, 2)] * 2
    write_conll(kiln.folder / "dev.conll", tagged)
    ran = kiln.here("evaluate", tagger, "dev.conll", "--json")
    predicted = [each["tags"] for each in lmkiln.predict(tagger, [[word for word, _ in text] for text in tagged])]
    right = [[tag for _, tag in text] for text in tagged]
    wanted = classification_report(right, predicted, output_dict=True, zero_division=0)
    rows = [["micro avg", *(ran.json[name] for name in ("f1", "precision", "recall", "entities"))]]
    rows += ran.json["sections"][0]["rows"]
    assert len(rows) == 4 and 0.3 < ran.json["f1"] < 0.9 and "'B-ORG'" in ran.stderr
    for kind, *figures in rows:
        assert figures == pytest.approx([wanted[kind][name] for name in ("f1-score", "precision", "recall", "support")])


def test_any_sequence_of_tags_is_scored_as_seqeval_does():
    from seqeval.metrics import f1_score

    choices = random.Random(0)
    tags = ["O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in ("A", "b-c"))]
    right = [choices.choices(tags, k=8) for _ in range(300)]
    predicted = [[choices.choice([tag, tag, choices.choice(tags)]) for tag in each] for each in right]
    scores = TagScores(marks_entities=True)
    for number, (ours, theirs) in enumerate(zip(right, predicted, strict=True)):
        scores.add(str(number), 1, 2, ours[3:], theirs[3:])
        scores.add(str(number), 0, 2, ours[:3], theirs[:3])
    assert scores.finish()["f1"] == pytest.approx(f1_score(right, predicted))


def test_stock_transformers_finds_the_same_entities(tagger):
    from transformers import pipeline

    text = "Then Ada Lovelace lived in London on 3."
    stock = pipeline("token-classification", model=str(tagger / "model"), aggregation_strategy="simple")(text)
    ours = lmkiln.predict(tagger, text)[0]["entities"]
    assert [(x["entity_group"], x["word"].strip()) for x in stock] == [(x["label"], x["text"]) for x in ours]
    assert len(ours) == 2


@pytest.mark.slow
def test_the_card_runs(kiln, tagger):
    assert "LOC" in assert_card_runs(kiln, tagger)


def test_it_resumes_exactly(kiln, tagger):
    shutil.copy(tagger.parent / "train.conll", kiln.folder)
    ran = kiln("train", *TAGGING, fault="at_step([30], lambda _: first_time() and kill())")
    assert "Resuming from step 20" in ran.stderr
    assert_same_run(kiln.folder / "run", tagger)


@pytest.mark.slow
def test_two_ranks_train_the_same_model(kiln, tagger):
    shutil.copy(tagger.parent / "train.conll", kiln.folder)
    kiln("train", *TAGGING, "--processes", "2")
    assert_close_runs(kiln.folder / "run", tagger, 5e-3)


def test_adapters_go_on_from_a_tagger_and_keep_its_output_layer(tmp_path, tagger):
    only_people = [[(word, "O" if "LOC" in tag else tag) for word, tag in text] for text in texts(40, 3)]
    data = write_conll(tmp_path / "people.conll", only_people)
    run = train_here("tag", data, base=tagger, budget="3steps", out=tmp_path / "run", **{"lora.rank": 2})
    assert read_json(run / "summary.json")["initial_valid_recall"] > 0.9
    assert "PER" in [each["label"] for each in lmkiln.predict(run, "Then Tom went to Rome on 1.")[0]["entities"]]


def test_parts_of_speech_are_given_for_each_word(kiln):
    classes = {"Then": "ADV", ".": "PUNCT"}
    tagged = [[(w, classes.get(w, "X" if t == "O" else "PROPN")) for w, t in text] for text in texts(100, 1)]
    write_conll(kiln.folder / "train.conll", tagged)
    summary = kiln.here("train", *TAGGING, "--budget", "25steps", "--json").json
    assert summary["valid_accuracy"] > 0.95 and "valid_f1" not in summary
    words = kiln.here("predict", "run", "--text", "Then Mary Ann went.").json["words"]
    assert [each["label"] for each in words] == ["ADV", "PROPN", "PROPN", "X", "PUNCT"]
    assert "`lmkiln train tag`" in kiln.here("train", "causal", "train.conll", status=2).stderr


def test_the_saved_model_scores_what_the_summary_says_after_a_shift(kiln):
    """A name is marked only 40% of the time, so a model that is right about that finds nothing until it is shifted."""
    choices = random.Random(0)
    for name in ("train", "valid"):
        rows = [[("Tom", choices.choices(["B-PER", "O"], [2, 3])[0]), (name + str(n), "O")] for n in range(300)]
        write_conll(kiln.folder / f"{name}.conll", rows)
    summary = kiln.here("train", *TAGGING, "--valid", "valid.conll", "--budget", "20steps", "--json").json
    scores = kiln.here("evaluate", "run", "valid.conll", "--json").json
    assert scores["recall"] > 0.9 and scores["f1"] == summary["valid_f1"]
    assert scores["loss"] == pytest.approx(summary["valid_loss"], rel=1e-4)


def test_a_shift_is_chosen_only_where_it_helps():
    def calibration(outside):
        scores = ShiftedScores(Tags(("O", "B-X", "I-X")), may_shift=True)
        example = {"labels": np.array([1, 0]), "first_tokens": np.arange(2), "tags": ["B-X", "O"]}
        example["window"] = {"text": "", "number": 0, "count": 1}
        for _ in range(40):
            scores.add(example, np.array([[outside, 0, -9], [1.7, 0, -9]]))
        return scores.finish()[1].calibration

    assert calibration(0.7)["shift"] == 1 and calibration(-1) is None


def test_a_published_model_in_another_scheme_is_served(tmp_path, tagger):
    from transformers import AutoTokenizer, BertConfig, BertForTokenClassification

    tokenizer = AutoTokenizer.from_pretrained(tagger / "model")
    names = dict(enumerate(["O", "B-PER", "I-PER", "E-PER", "S-PER"]))
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = BertForTokenClassification(BertConfig(vocab_size=len(tokenizer), id2label=names, **shape))
    model.classifier.bias.data = torch.tensor([0, 0, 0, 0, 9.0])
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path / "model")
    data = write_lines(tmp_path / "a.jsonl", [json.dumps({"tokens": ["Tom", "went"], "ner_tags": [4, 0]})])
    scores = lmkiln.evaluate(tmp_path / "model", data)
    assert (scores["precision"], scores["recall"]) == (0.5, 1)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("(Zoë's 3.14, U.S.)", ["(", "Zoë", "'", "s", "3.14", ",", "U", ".", "S", ".", ")"]),
        ("भारत की राजधानी", ["भारत", "की", "राजधानी"]),
        ("在北京ABC\tx_y", ["在", "北", "京", "ABC", "x", "_", "y"]),
    ],
)
def test_raw_text_is_split_into_words(text, words):
    assert [text[start:end] for start, end in Words.of_text(text).offsets] == words


def test_the_fast_pass_over_frozen_layers_gives_the_stock_loss():
    from transformers import DistilBertConfig, DistilBertForTokenClassification

    config = DistilBertConfig(vocab_size=20, dim=16, n_layers=2, n_heads=2, hidden_dim=16, initializer_range=0.5)
    model = DistilBertForTokenClassification(config).eval()
    model.distilbert.embeddings.requires_grad_(False)
    batch = lmkiln.Batch.of([[1, 2, 3, 4], [5, 6]], [[0, 1, lmkiln.NO_TARGET, 1], [1, 0]])
    loss, logits = FastTaggerLoss(model, Setup(), fast_encoder(model), frozen_layers=1).eval_step(batch)
    stock_loss, stock_logits = TaggerLoss(model, Setup()).eval_step(batch)
    is_real = torch.from_numpy(batch.extra["attention_mask"]) > 0
    torch.testing.assert_close((loss, logits[is_real]), (stock_loss, stock_logits[is_real]), atol=1e-4, rtol=1e-4)


def test_an_onnx_export_is_served_with_its_entities_marked(serve, tagger, browser, tmp_path):
    lmkiln.export(tagger, to="onnx", out=tmp_path / "onnx")
    server = serve(tmp_path / "onnx")
    text = f"{MARKUP} Ada Lovelace lived in London."
    (wanted,) = lmkiln.predict(tagger, text)
    close = [each | {"confidence": pytest.approx(each["confidence"], abs=1e-4)} for each in wanted["entities"]]
    assert close and server.predict(text) == [{"entities": close}]
    shown = try_on(page_of(browser, server), text)
    assert shown.locator("mark").all_text_contents() == [each["text"] + each["label"] for each in wanted["entities"]]
    shown.locator("small").evaluate_all("labels => labels.forEach(label => label.remove())")
    assert shown.text_content() == text
