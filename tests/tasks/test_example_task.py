"""A user's own task on records gets all that the built-in ones have."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from support import ANIMALS, ROOT, assert_close_runs, assert_same_run, metrics, read_json, train_here, write_lines

import lmkiln

EXAMPLE = ROOT / "examples/question_answering.py"
ANSWERING = [f"{EXAMPLE}:QuestionAnswering", "train.jsonl", "--model.layers", "1", "--model.width", "64"]
ANSWERING += ["--data.length", "40", "--batch-tokens", "512", "--budget", "60steps", "--checkpoint-every", "20steps"]
ANSWERING += ["--device", "cpu", "--out", "run"]
SMALL = {"model.layers": 1, "model.width": 32, "tokenizer": "bytes", "batch_tokens": 400, "budget": "3steps"}


def questions(count, seed):
    """Each passage names one animal, somewhere. Some passages need several windows."""
    choices = random.Random(seed)
    for number in range(count):
        before, after = ("It rained all day. " * choices.randint(0, 5) for _ in range(2))
        animal = choices.choice(ANIMALS)
        answers = {"text": [animal], "answer_start": [len(before) + len("We saw a ")]}
        context = f"{before}We saw a {animal} on day {seed}{number}. {after}"
        yield json.dumps({"question": "What did we see?", "context": context, "answers": answers})


@pytest.fixture(scope="session")
def answerer(made_once):
    def make(kiln):
        unanswerable = json.dumps({"question": "Why?", "context": "No.", "answers": {"text": [], "answer_start": []}})
        write_lines(kiln.folder / "train.jsonl", [*questions(300, 1), unanswerable])
        kiln.here("train", *ANSWERING)

    return made_once("answerer", make) / "run"


def test_question_answering_learns_and_is_evaluated_by_its_own_code(kiln, answerer):
    summary = read_json(answerer / "summary.json")
    assert summary["valid_f1"] > 90 and summary["ledger"]["dropped"] == {"no_answer": 1}
    write_lines(kiln.folder / "dev.jsonl", questions(40, 2))
    assert "--code question_answering.py" in kiln.refusal("evaluate", answerer, "dev.jsonl")
    scores = kiln.here("evaluate", answerer, "dev.jsonl", "--code", EXAMPLE, "--json").json
    assert scores["exact_match"] > 90 and scores["examples"] > 40
    assert "can only evaluate" in kiln.here("generate", answerer, "--prompt", "a", status=2).stderr


def test_question_answering_saves_a_stock_model(answerer):
    from transformers import AutoModelForQuestionAnswering, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(answerer / "model")
    inputs = tokenizer("What did we see?", "It rained all day. We saw a fox on day 7. ", return_tensors="pt")
    start = AutoModelForQuestionAnswering.from_pretrained(answerer / "model")(**inputs).start_logits.argmax()
    assert tokenizer.decode(inputs["input_ids"][0, start:]).lstrip().startswith("fox")


def test_question_answering_resumes_exactly_and_runs_on_two_ranks(kiln, answerer):
    shutil.copy(answerer.parent / "train.jsonl", kiln.folder)
    assert (
        "Resuming from step 20"
        in kiln("train", *ANSWERING, fault="at_step([30], lambda _: first_time() and kill())").stderr
    )
    assert_same_run(kiln.folder / "run", answerer)
    kiln("train", *ANSWERING, "--out", "two", "--processes", "2")
    assert [row["loss"] for row in metrics(kiln.folder / "two")[:10]] == pytest.approx(
        [row["loss"] for row in metrics(answerer)[:10]], abs=2e-3
    )
    assert read_json(kiln.folder / "two/summary.json")["valid_f1"] > 90


class Shapes(lmkiln.ExampleTask):
    """Each example is two sequences, with arrays of no, one and two axes, and some text."""

    role = "AutoModel"

    def examples(self, records):
        for record in records:
            count = record["count"]
            ids = np.full((2, count + 1), 65 + count)
            yield [
                {
                    "input_ids": ids,
                    "weight": count / 2,
                    "marks": [1] * count or np.zeros(0, int),
                    "grid": np.eye(count + 1),
                    "name": str(count),
                }
            ]

    def loss(self, model, batch):
        hidden = model(input_ids=batch.input_ids.flatten(0, 1)).last_hidden_state
        return (hidden[:, 0, 0].view(-1, 2).sum(1) - batch.extra["weight"]).square().sum(), batch.extra["weight"]

    def score(self, model, results):
        pairs = [
            (x["name"], float(y)) for result in results for x, y in zip(result.examples, result.outputs, strict=True)
        ]
        return {"matched": np.mean([int(name) / 2 == weight for name, weight in pairs])}


@pytest.fixture
def counts(tmp_path):
    return write_lines(tmp_path / "counts.jsonl", [json.dumps({"count": n % 7, "id": f"row {n}"}) for n in range(100)])


def test_arrays_of_any_shape_are_stored_and_padded(tmp_path, counts):
    run = train_here(Shapes, counts, **SMALL, out=tmp_path / "run")
    assert read_json(run / "summary.json")["valid_matched"] == 1
    rows = list(lmkiln.batches(run))
    assert len({row["weight"] for row in rows}) > 2
    for row in rows:
        count = int(2 * row["weight"])
        assert np.sum(row["attention_mask"]) == 2 * (count + 1) and sum(row["marks"]) == count
        assert np.sum(np.array(row["input_ids"]) == 65 + count) == 2 * (count + 1)
        assert np.array_equal(np.array(row["grid"])[: count + 1, : count + 1], np.eye(count + 1))


class Contrast(lmkiln.ExampleTask):
    """Each row's loss depends on the others of its group, and the sum is divided by the number of groups."""

    role = "classifier"
    rows_together = 3

    def examples(self, records):
        return ([{"input_ids": self.encode(record["id"])}] for record in records)

    def loss(self, model, batch):
        scores = model(input_ids=batch.input_ids, **batch.extra).logits[:, 0]
        return sum(-group.log_softmax(0)[0] for group in scores.split(self.rows_together or len(scores)))

    def loss_divisor(self, batch):
        return -(-len(batch.labels) // (self.rows_together or len(batch.labels)))


class WholeBatch(Contrast):
    rows_together = None


@pytest.mark.parametrize("task", [Contrast, WholeBatch])
def test_rows_that_belong_together_are_never_parted(tmp_path, counts, task):
    whole = train_here(task, counts, **SMALL, out=tmp_path / "whole")
    parted = train_here(task, counts, **SMALL, micro_batch_tokens=28, out=tmp_path / "parted")
    assert_close_runs(parted, whole, 1e-4)
    rows = metrics(whole)[0]["blocks"]
    groups = [len(group) for group in torch.arange(rows).split(task.rows_together or rows)]
    assert metrics(whole)[0]["loss"] == pytest.approx(np.log(groups).mean())  # A new model scores all rows alike.


def test_ranks_share_whole_groups():
    rows = np.arange(11)[:, None]
    batch = lmkiln.Batch(rows, rows, rows, rows_together=3)
    shares = [batch.share(rank, 3).input_ids.ravel().tolist() for rank in range(3)]
    assert shares == [[0, 1, 2], [3, 4, 5], [6, 7, 8, 9, 10]]


def test_changed_examples_are_not_taken_from_the_cache(counts, monkeypatch):
    class Repeats(Contrast):
        times = 1

        def examples(self, records):
            return ([{"input_ids": [65] * self.times}] for _ in records)

    before = lmkiln.prepare(Repeats, counts, tokenizer="bytes")["tokens"]
    monkeypatch.setattr(Repeats, "times", 2)
    assert lmkiln.prepare(Repeats, counts, tokenizer="bytes")["tokens"] == 2 * before


@pytest.mark.parametrize(
    ("made", "role", "message"),
    [
        ({"input_ids": [1]}, "decoder", "must yield once for each record"),
        ([{"ids": [1]}], "decoder", "a dict whose input_ids"),
        ([{"input_ids": [[1], [1, 2]]}], "decoder", "rows of one length"),
        ([{"input_ids": [1] * 600}], "decoder", "has 600 input_ids, and a row holds 512"),
        ([{"input_ids": [999]}], "decoder", "must be from 0 to 256"),
        ([{"input_ids": [1], "other": {1}}], "decoder", "arrays of numbers, text and lists"),
        ([], "decoder", "100 no examples"),
        ([], "AutoModelForQuestionAnswer", "Did you mean AutoModelForQuestionAnswering"),
    ],
)
def test_a_mistake_in_the_examples_is_named(counts, made, role, message):
    task = type("Wrong", (lmkiln.ExampleTask,), {"role": role, "examples": lambda _, records: [made] * len(records)})
    with pytest.raises(lmkiln.InputError, match=message):
        lmkiln.prepare(task, counts, tokenizer="bytes")
