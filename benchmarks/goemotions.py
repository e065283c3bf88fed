"""Macro F1 on GoEmotions' test set, after training a multi-label classifier from a small published encoder.

The dev set chooses the best step and the thresholds. Stock transformers scores the saved model, and gives each label
whose probability is over 0.5. The target is a macro F1 of 45 in ten minutes.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import LMKILN, hardware, measure, read_lines, spread
from sklearn.metrics import f1_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer

BATCH_ROWS = 64


@torch.no_grad()
def stock_scores(folder, lines):
    """Returns the macro and micro F1, in percent."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder).eval()
    names = [model.config.id2label[number] for number in range(model.config.num_labels)]
    rows = sorted((line.split("\t") for line in lines), key=lambda row: len(row[0]))
    right = np.array([[name in row[1].split(",") for name in names] for row in rows])
    given = []
    for start in range(0, len(rows), BATCH_ROWS):
        texts = [row[0] for row in rows[start : start + BATCH_ROWS]]
        inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        given.append(model(**inputs).logits.sigmoid().numpy() > 0.5)
    return [100 * f1_score(right, np.concatenate(given), average=each, zero_division=0) for each in ("macro", "micro")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds train.tsv, dev.tsv and test.tsv, perhaps gzipped")
    parser.add_argument("--base", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--rows", type=int, help="read only so many rows to train and to test on, for a quick try")
    parser.add_argument("--keep", type=Path, help="a folder to leave the runs in")
    arguments, more = parser.parse_known_args()  # Any other option goes to lmkiln.
    train, dev, test = (next(arguments.folder.glob(f"{name}.tsv*")) for name in ("train", "dev", "test"))
    print(hardware(), flush=True)

    found = []
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(arguments.seeds):
            run = (arguments.keep or Path(scratch)) / f"seed-{seed}"
            # The files have no header, and a cell such as 4,27 could be a decimal.
            data = [train, "--valid", dev, "--data.column", 1, "--data.label", 2, "--data.label-kind", "multi"]
            data += ["--data.limit", arguments.rows] if arguments.rows else []
            options = ["--base", arguments.base, "--budget", f"{arguments.seconds}s", "--seed", seed, *more]
            command = [*LMKILN, "train", "classify", *data, *options, "--out", run, "--json"]
            summary = json.loads(measure(command, Path(scratch) / "output").stdout)
            macro, micro = stock_scores(run / "model", read_lines(test)[: arguments.rows])
            found.append(macro)
            used = f"{summary['train_seconds']:.0f} s, {summary['steps']:,} steps"
            print(f"seed {seed}: macro F1 {macro:.1f}, micro F1 {micro:.1f}; {used}", flush=True)
    print(f"Macro F1: {spread(found, '.1f')}")


if __name__ == "__main__":
    main()
