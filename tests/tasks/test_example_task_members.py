"""A user's own task on records can serve `predict`, and have its batches padded to a few shapes."""

import json

import numpy as np
import pytest
import torch.nn.functional as F
from support import assert_close_runs, read_json, train_here, write_lines

import lmkiln
from lmkiln.data.batching.batch import padded_examples
from lmkiln.data.batching.fixed_shapes import FixedShapes
from lmkiln.devices.device import Device
from lmkiln.training.evaluator import _without_padding

SMALL = {"model.layers": 1, "model.width": 32, "tokenizer": "bytes", "batch_tokens": 200, "budget": "30steps"}
CODE = """
import torch

import lmkiln


class Vowels(lmkiln.ExampleTask):
    role = "AutoModelForTokenClassification"

    def examples(self, records):
        for record in records:
            yield [{"input_ids": self.encode(record["text"]), "labels": [int(x in "aeiou") for x in record["text"]]}]

    def predict(self, model, records):
        for record in records:
            logits = model(torch.tensor([self.encode(record["text"])[: self.length]])).logits
            yield {"id": record.get("id"), "vowels": int(logits.argmax(-1).sum())}
"""


@pytest.fixture
def words(tmp_path):
    choices = np.random.default_rng(0)
    texts = ["".join(choices.choice(list("aeioubcd"), choices.integers(3, 60))) for _ in range(200)]
    return write_lines(tmp_path / "words.jsonl", [json.dumps({"text": text}) for text in texts])


def test_predict_runs_the_tasks_own_code_once_it_is_named(kiln, words):
    (kiln.folder / "vowels.py").write_text(CODE, encoding="utf-8")
    options = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    kiln.here("train", "vowels.py:Vowels", words, *options, "--out", "run")
    write_lines(kiln.folder / "in.csv", ["id,text", "7,cabbie", ",", "8,bcd"])
    lines = kiln.here("predict", "run", "--input", "in.csv", "--code", "vowels.py").stdout.splitlines()
    assert lines == ['{"id": "7", "vowels": 3}', "", '{"id": "8", "vowels": 0}']
    found = lmkiln.predict(kiln.folder / "run", ["audio", " ", {"text": "be", "id": 1}], code=kiln.folder / "vowels.py")
    assert found == [{"id": None, "vowels": 4}, None, {"id": 1, "vowels": 1}]


class Weighted(lmkiln.ExampleTask):
    """It has an array with an entry for each row, and one with two for each token."""

    role = "tagger"
    can_be_padded = True
    shapes = set()  # noqa: RUF012

    def examples(self, records):
        for record in records:
            ids = np.array(self.encode(record["text"]))
            yield [{"input_ids": ids, "labels": ids % 2, "weight": len(ids) / 30, "hints": np.eye(2)[ids % 3 % 2]}]

    def loss(self, model, batch):
        if model.training:
            self.shapes.add(tuple(batch.input_ids.shape))
        logits = model(batch.input_ids, batch.extra["attention_mask"]).logits + batch.extra["hints"]
        losses = F.cross_entropy(logits.transpose(1, 2), batch.labels, reduction="none")
        return (losses.sum(1) * batch.extra["weight"]).sum()


def test_padding_to_few_shapes_changes_no_loss(tmp_path, words, monkeypatch):
    plain = train_here(Weighted, words, **SMALL, out=tmp_path / "plain")
    every_shape = set(Weighted.shapes)
    Weighted.shapes.clear()
    original = Device.__init__

    def as_a_gpu(device, *arguments):
        original(device, *arguments)
        device.wants_few_shapes = True

    monkeypatch.setattr(Device, "__init__", as_a_gpu)
    padded = train_here(Weighted, words, **SMALL, out=tmp_path / "padded")
    assert read_json(padded / "plan.json")["stages"] == read_json(plain / "plan.json")["stages"]
    assert_close_runs(padded, plain, 1e-3)
    assert len(Weighted.shapes) <= 16 < len(every_shape)


def test_outputs_lose_the_padding_of_a_fixed_shape():
    rows = [{"input_ids": np.arange(n), "labels": np.arange(n), "weight": np.array(0.5)} for n in (3, 5)]
    batch = padded_examples(rows, 0)
    ((part, real_rows),) = FixedShapes([16], 64, 1, 0).parts(batch)
    assert part.extra["weight"].tolist() == [0.5, 0.5, 0, 0]
    assert np.array_equal(_without_padding(part.labels, part, real_rows, 5), batch.labels)


def test_arrays_that_cannot_be_padded_are_refused(tmp_path, words):
    class Spans(Weighted):
        def examples(self, records):
            return ([{"input_ids": [1, 2, 3], "span": [0, 1]}] for _ in records)

    with pytest.raises(lmkiln.InputError, match="an entry for each row or for each token"):
        train_here(Spans, words, **SMALL, out=tmp_path / "run")
