"""Races lmkiln against the transformers Trainer on a folder of text, one after the other."""

import argparse
import json
import shlex
import sys
import tempfile
from pathlib import Path

from common import LMKILN, hardware, measure
from judge import bits_per_byte, masked_loss

# Each peer has the best of the settings in docs/performance.md, for 240 s on two cores. Other races need their own.
RACES = {
    "causal": {"judge": bits_per_byte, "budget": "80s", "options": [], "peer": "--rate 3e-3"},
    "masked": {
        "judge": masked_loss,
        "budget": "120s",
        "options": ["--vocab-size", "2048"],
        "peer": "--masked 0.3 --rows 16 --length 128 --rate 1.5e-3",
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=RACES)
    parser.add_argument("train", type=Path, help="a folder of UTF-8 text files, gzipped or not")
    parser.add_argument("valid", type=Path, help="the same, held out")
    parser.add_argument("--budget", nargs="+", help="lmkiln's budgets")
    parser.add_argument("--peer-seconds", default="240")
    parser.add_argument("--peer", nargs="*", help="settings of trainer_peer.py, each quoted")
    parser.add_argument("--seeds", nargs="+", default=["0"])
    arguments = parser.parse_args()
    race = RACES[arguments.task]
    print(hardware(), flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)

        def report(name, seed, model, measured, seconds):
            tokens = json.loads(measured.stdout.splitlines()[-1])["tokens"]
            print(
                f"{race['judge'](model, arguments.valid):.4f} {race['judge'].__name__}  {name}, seed {seed}: "
                f"{float(seconds):.0f} s, {tokens / 1e6:.2f}M tokens, {measured.peak_bytes / 1e9:.2f} GB",
                flush=True,
            )

        for seed in arguments.seeds:
            for budget in arguments.budget or [race["budget"]]:
                run = work / f"lmkiln-{budget}-{seed}"
                options = [arguments.task, arguments.train, "--valid", arguments.valid, *race["options"]]
                options += ["--budget", budget, "--seed", seed]
                measure([*LMKILN, "prepare", *options], work / "output")
                measured = measure([*LMKILN, "train", *options, "--out", run, "--json"], work / "output")
                seconds = json.loads(measured.stdout)["train_seconds"]
                report(f"lmkiln --budget {budget}", seed, run / "model", measured, seconds)
            for settings in [race["peer"]] if arguments.peer is None else arguments.peer:
                peer = [sys.executable, Path(__file__).with_name("trainer_peer.py"), arguments.train, work]
                peer += [work / "peer", "--seconds", arguments.peer_seconds, "--seed", seed, *shlex.split(settings)]
                if arguments.task == "masked":  # Losses per token compare only under one tokenizer.
                    peer += ["--tokenizer", run / "tokenizer"]
                report(
                    f"Trainer {settings}", seed, work / "peer", measure(peer, work / "output"), arguments.peer_seconds
                )


if __name__ == "__main__":
    main()
