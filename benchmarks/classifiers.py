"""SST-2 dev accuracy from a published encoder, and from lmkiln's own beside the same shape from random weights.

Validation data is held out of the training file, so the dev set chooses nothing.
"""

import argparse
import json
import tempfile
from pathlib import Path

from common import LMKILN, hardware, measure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sst2", type=Path, help="GLUE's SST-2 folder")
    parser.add_argument("text", type=Path, help="a folder of text to pre-train on")
    parser.add_argument("--parts", nargs="+", choices=["published", "own"], default=["published", "own"])
    parser.add_argument("--published-budget", default="15min")
    parser.add_argument("--pretraining-budget", default="10min")
    parser.add_argument("--tuning-budget", default="1epochs")
    arguments = parser.parse_args()
    train, dev = (next(arguments.sst2.glob(f"{name}.tsv*")) for name in ("train", "dev"))
    print(hardware(), flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)

        def lmkiln(*words):
            return json.loads(measure([*LMKILN, *words, "--json"], work / "output").stdout)

        def classify(name, *options):
            summary = lmkiln("train", "classify", train, *options, "--out", work / name)
            accuracy = lmkiln("evaluate", work / name, dev)["accuracy"]
            print(f"{accuracy:.1%}  {name}: {summary['train_seconds']:.0f} s, {summary['steps']} steps", flush=True)

        if "published" in arguments.parts:
            base = "distilbert/distilbert-base-uncased"
            classify("distilbert", "--base", base, "--budget", arguments.published_budget)
        if "own" in arguments.parts:
            encoder, budget = work / "encoder", ["--budget", arguments.tuning_budget]
            summary = lmkiln(
                "train", "masked", arguments.text, "--budget", arguments.pretraining_budget, "--out", encoder
            )
            shape = json.loads((encoder / "plan.json").read_bytes())["model"]
            print(f"encoder {shape['layers']} x {shape['width']}, {summary['tokens']:,} tokens", flush=True)
            classify("pre-trained", "--base", encoder, *budget)
            same = [word for name in ("layers", "width", "heads") for word in (f"--model.{name}", shape[name])]
            classify("random weights", "--tokenizer", encoder, *same, *budget)
            classify("random weights, AdamW", "--tokenizer", encoder, *same, *budget, "--optimizer.lr", "1e-3")


if __name__ == "__main__":
    main()
