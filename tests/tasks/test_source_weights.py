"""--data.weights shares out tokens, even where one source's examples are far longer than another's."""

import json
from collections import Counter

import numpy as np
import pytest
from support import write_lines

import lmkiln


def write_source(path, letter, length, count):
    """Each example is a run of one letter, and under the byte tokenizer each letter is a token."""
    texts = [letter * (length + number % 9) for number in range(count)]
    conversations = [[{"role": "user", "content": text}, {"role": "assistant", "content": text}] for text in texts]
    lines = {
        ".txt": texts,
        ".csv": ["text,label", *(f"{text},{letter}" for text in texts)],
        ".jsonl": [json.dumps({"messages": each}) for each in conversations],
    }
    write_lines(path, lines[path.suffix])


@pytest.mark.parametrize(
    ("task", "suffix", "more"),
    [
        ("classify", ".csv", []),
        ("classify", ".csv", ["--data.no-shuffle"]),
        ("chat", ".jsonl", []),
        ("masked", ".txt", ["--data.no-pack", "--data.documents", "line"]),
    ],
)
def test_each_source_has_its_share_of_an_epochs_tokens(kiln, task, suffix, more):
    write_source(kiln.folder / f"long{suffix}", "a", 120, 40)
    write_source(kiln.folder / f"short{suffix}", "b", 24, 40)
    data = [f"long{suffix}", f"short{suffix}", "--data.weights", "1", "3", "--tokenizer", "bytes", *more]
    shape = ["--model.layers", "1", "--model.width", "32", "--data.length", "512", "--batch-tokens", "2048"]
    summary = kiln.here("train", task, *data, *shape, "--budget", "1epoch", "--out", "run", "--json").json
    rows = [row["input_ids"] for row in lmkiln.batches(kiln.folder / "run")]
    counts = Counter(np.concatenate(rows).tolist())
    vocabulary = json.loads((kiln.folder / "run/model/tokenizer.json").read_bytes())["model"]["vocab"]
    assert counts[vocabulary["b"]] / counts[vocabulary["a"]] == pytest.approx(3, rel=0.2)
    assert summary["tokens"] == pytest.approx(summary["ledger"]["kept_tokens"], rel=0.1)
