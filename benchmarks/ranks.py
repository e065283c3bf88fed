"""The speed of two single-thread ranks beside one, on the same batches."""

import argparse
from contextlib import ExitStack
from pathlib import Path

from common import hardware, spread
from turns import suspended_run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--parallel", nargs="+", default=["ddp", "fsdp"])
    arguments = parser.parse_args()
    print(hardware(), flush=True)
    command = ["causal", arguments.text, "--model.layers", 4, "--model.width", 256, "--vocab-size", 2048]
    command += ["--data.length", 256, "--batch-tokens", 8192, "--budget", "2000steps", "--device", "cpu"]
    choices = [[], *(["--processes", 2, "--parallel", kind] for kind in arguments.parallel)]
    with ExitStack() as stack:
        runs = [stack.enter_context(suspended_run(*command, *choice, OMP_NUM_THREADS="1")) for choice in choices]
        rounds = [[run.step_seconds(1) for run in runs] for _ in range(arguments.rounds)]
    print(f"Seconds a step on one rank: {spread([alone for alone, *_ in rounds], '.2f')}")
    for index, kind in enumerate(arguments.parallel, 1):
        print(f"Gain from two, {kind}: {spread([times[0] / times[index] for times in rounds], '.2f')}")


if __name__ == "__main__":
    main()
