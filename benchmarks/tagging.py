"""Races `train tag` against the transformers Trainer, from the same base model.

One judge scores both: stock transformers gives each word's first token a tag, and seqeval counts the entities.
Neither side sees the judged files. Give the peer several rates, choose by the first file, and report the last.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
from common import LMKILN, hardware, measure
from seqeval.metrics import f1_score
from tagging_peer import first_tokens, read_conll
from transformers import AutoModelForTokenClassification, AutoTokenizer

ROWS = 32


@torch.no_grad()
def entity_f1(folder, sentences):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForTokenClassification.from_pretrained(folder).eval()
    rows = [(tokenizer(words, is_split_into_words=True, truncation=True), tags) for words, tags in sentences]
    rows.sort(key=lambda row: len(row[0]["input_ids"]))
    predicted = []
    for start in range(0, len(rows), ROWS):
        chosen = rows[start : start + ROWS]
        batch = tokenizer.pad([{"input_ids": encoded["input_ids"]} for encoded, _ in chosen], return_tensors="pt")
        for (encoded, tags), best in zip(chosen, model(**batch).logits.argmax(-1).tolist(), strict=True):
            found = {word: model.config.id2label[best[at]] for word, at in first_tokens(encoded).items()}
            predicted.append([found.get(word, "O") for word in range(len(tags))])
    return f1_score([tags for _, tags in rows], predicted)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="CoNLL columns with BIO tags")
    parser.add_argument("judged", type=Path, nargs="+", help="the same, such as the dev and the test set")
    parser.add_argument("--base", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--parts", nargs="+", choices=["peer", "lmkiln"], default=["peer", "lmkiln"])
    parser.add_argument("--seconds", type=float, default=80, help="lmkiln's budget")
    parser.add_argument("--peer-seconds", type=float, default=240)
    parser.add_argument("--peer-rate", type=float, nargs="+", default=[1e-4])
    parser.add_argument("--peer-rows", type=int, default=16)
    parser.add_argument("--bf16", action="store_true", help="for the peer, on a CPU that has instructions for it")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--judged-sentences", type=int, help="judge only so many of each file, for a quick trial")
    parser.add_argument("--options", nargs=argparse.REMAINDER, default=[], help="further options for lmkiln")
    arguments = parser.parse_args()
    judged = {path.name: read_conll(path)[: arguments.judged_sentences] for path in arguments.judged}
    shared = ["--base", arguments.base, "--seed", arguments.seed]
    print(hardware(), flush=True)

    def report(about, folder):
        scores = ", ".join(f"{name} {entity_f1(folder, sentences):.1%}" for name, sentences in judged.items())
        print(f"{about}: entity F1 on {scores}", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)

        def run(*command):
            return json.loads(measure(command, work / "output").stdout.splitlines()[-1])

        if "lmkiln" in arguments.parts:
            options = ["--budget", f"{arguments.seconds:g}s", "--out", work / "run", "--json", *arguments.options]
            summary = run(*LMKILN, "train", "tag", arguments.train, *shared, *options)
            report(f"lmkiln, {summary['train_seconds']:.0f} s, {summary['steps']} steps", work / "run/model")
        for rate in arguments.peer_rate if "peer" in arguments.parts else []:
            options = ["--seconds", arguments.peer_seconds, "--rate", rate, "--rows", arguments.peer_rows]
            options += ["--bf16"] if arguments.bf16 else []
            script = Path(__file__).with_name("tagging_peer.py")
            steps = run(sys.executable, script, arguments.train, work / "peer", *shared, *options)["steps"]
            report(f"Trainer at {rate:g}, {arguments.peer_seconds:.0f} s, {steps} steps", work / "peer")


if __name__ == "__main__":
    main()
