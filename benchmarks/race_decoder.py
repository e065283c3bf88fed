"""Races lmkiln against the transformers Trainer on a folder of text, one after the other, in bits per byte."""

import argparse
import json
import shlex
import sys
import tempfile
from pathlib import Path

from common import LMKILN, hardware, measure
from judge import bits_per_byte, passages

# The best of the settings in docs/performance.md, for 240 s on two cores. Other races need their own.
TUNED_PEER = "--layers 2 --width 128 --vocabulary 2048 --rows 8 --length 256 --rate 6e-3"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="a folder of UTF-8 text files, gzipped or not")
    parser.add_argument("valid", type=Path, help="the same, held out")
    parser.add_argument("--budget", nargs="*", default=["80s"], help="lmkiln's budgets")
    parser.add_argument("--peer-seconds", default="240")
    parser.add_argument("--peer", nargs="*", default=[TUNED_PEER], help="settings of trainer_peer.py, each quoted")
    parser.add_argument("--seeds", nargs="+", default=["0"])
    arguments = parser.parse_args()
    texts = passages(arguments.valid)
    print(hardware(), flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)

        def report(name, seed, model, measured, seconds):
            tokens = json.loads(measured.stdout.splitlines()[-1])["tokens"]
            print(
                f"{bits_per_byte(model, texts):.4f} bits per byte  {name}, seed {seed}: {float(seconds):.0f} s, "
                f"{tokens / 1e6:.2f}M tokens, {measured.peak_bytes / 1e9:.2f} GB",
                flush=True,
            )

        for seed in arguments.seeds:
            for budget in arguments.budget:
                run = work / f"lmkiln-{budget}-{seed}"
                options = ["causal", arguments.train, "--valid", arguments.valid, "--budget", budget, "--seed", seed]
                measure([*LMKILN, "prepare", *options], work / "output")
                measured = measure([*LMKILN, "train", *options, "--out", run, "--json"], work / "output")
                seconds = json.loads(measured.stdout)["train_seconds"]
                report(f"lmkiln --budget {budget}", seed, run / "model", measured, seconds)
            for settings in arguments.peer:
                peer = [sys.executable, Path(__file__).with_name("trainer_peer.py"), arguments.train, work]
                timing = ["--seconds", arguments.peer_seconds, "--seed", seed]
                measured = measure([*peer, work / "peer", *timing, *shlex.split(settings)], work / "output")
                report(f"Trainer {settings}", seed, work / "peer", measured, arguments.peer_seconds)


if __name__ == "__main__":
    main()
