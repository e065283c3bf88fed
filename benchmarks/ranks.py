"""The speed of two single-thread ranks beside one, on the same batches."""

import argparse
import json
import statistics
import tempfile
from itertools import pairwise
from pathlib import Path

from common import LMKILN, hardware, measure, read_lines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--parallel", nargs="+", default=["ddp", "fsdp"])
    arguments = parser.parse_args()
    print(hardware(), flush=True)
    shape = [
        "--model.layers",
        4,
        "--model.width",
        256,
        "--vocab-size",
        2048,
        "--data.length",
        256,
        "--batch-tokens",
        4096,
    ]

    def step_seconds(*options):
        with tempfile.TemporaryDirectory() as scratch:
            run = Path(scratch) / "run"
            command = [*LMKILN, "train", "causal", arguments.text, *shape, "--budget", "12steps", "--device", "cpu"]
            measure([*command, "--out", run, *options], Path(scratch) / "output", OMP_NUM_THREADS="1")
            times = [json.loads(line)["seconds"] for line in read_lines(run / "metrics.jsonl")]
        return statistics.median(later - earlier for earlier, later in pairwise(times))

    for _ in range(arguments.rounds):
        alone = step_seconds()
        for kind in arguments.parallel:
            two = step_seconds("--processes", 2, "--parallel", kind)
            print(
                f"{kind}: a step takes {alone:.3f} s on one rank and {two:.3f} s on two: {alone / two:.2f} x",
                flush=True,
            )


if __name__ == "__main__":
    main()
