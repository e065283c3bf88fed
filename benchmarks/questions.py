"""Scores a decoder on BLiMP's and HellaSwag's rows with lmkiln and with lm-eval, which must agree.

    pip install lm-eval
    python benchmarks/questions.py blimp.jsonl hellaswag.jsonl

lm-eval runs its own task definitions, on the same rows. It exits with status 1 if any figure differs.
"""

import argparse
import json
import sys
import time

import datasets
import lm_eval
from common import hardware, read_lines
from lm_eval.models.huggingface import HFLM

import lmkiln


def by_the_harness(model, task, rows):
    datasets.load_dataset = lambda *_, **__: datasets.DatasetDict(
        dict.fromkeys(("train", "validation"), datasets.Dataset.from_list(rows))
    )
    results = lm_eval.simple_evaluate(HFLM(model, device="cpu", batch_size=16), tasks=[task], bootstrap_iters=0)
    return {name.removesuffix(",none"): x for name, x in results["results"][task].items() if isinstance(x, float)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("blimp")
    parser.add_argument("hellaswag")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--rows", type=int, default=10**9, help="evenly spaced ones of each file")
    arguments = parser.parse_args()
    print(hardware(), flush=True)
    agrees = True
    # All of BLiMP's tasks are one definition.
    for task, file in (("blimp_adjunct_island", arguments.blimp), ("hellaswag", arguments.hellaswag)):
        rows = list(map(json.loads, read_lines(file)))
        rows = rows[:: max(1, len(rows) // arguments.rows)]
        started = time.perf_counter()
        ours = lmkiln.evaluate(arguments.model, rows, device="cpu")
        seconds = time.perf_counter() - started
        theirs = by_the_harness(arguments.model, task, rows)
        for name, value in theirs.items():
            print(
                f"{task} {name} on {len(rows):,} rows: lmkiln {ours[name]:.4f} in {seconds:.0f} s, lm-eval {value:.4f}"
            )
        agrees &= bool(theirs) and all(abs(ours[name] - value) < 1e-9 for name, value in theirs.items())
    sys.exit(not agrees)


if __name__ == "__main__":
    main()
