"""The speed of two single-thread ranks beside one, on the same batches.

Ranks wait for the slower core, so the machine's own limit is measured too: two runs that never talk, side by side.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from common import hardware, spread
from turns import suspended_run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--batch-tokens", type=int, default=8192)
    parser.add_argument("--parallel", nargs="+", default=["ddp", "fsdp"])
    arguments = parser.parse_args()
    print(hardware(), flush=True)
    command = ["causal", arguments.text, "--model.layers", 4, "--model.width", 256, "--vocab-size", 2048]
    command += ["--data.length", 256, "--batch-tokens", arguments.batch_tokens]
    command += ["--budget", "2000steps", "--device", "cpu"]
    choices = [[], [], *(["--processes", 2, "--parallel", kind] for kind in arguments.parallel)]
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        runs = [stack.enter_context(suspended_run(*command, *choice, OMP_NUM_THREADS="1")) for choice in choices]
        alone, times = [], {name: [] for name in (*arguments.parallel, "two unconnected runs")}
        for _ in range(arguments.rounds):
            alone.append(runs[0].step_seconds(1))
            for kind, run in zip(arguments.parallel, runs[2:], strict=True):
                times[kind].append(run.step_seconds(1))
            times["two unconnected runs"].append(max(pool.map(lambda run: run.step_seconds(1), runs[:2])) / 2)
    print(f"Seconds a step on one rank: {spread(alone, '.2f')}")
    for name, seconds in times.items():
        gains = [one / two for one, two in zip(alone, seconds, strict=True)]
        print(f"Gain from {name}: {spread(gains, '.2f')}")


if __name__ == "__main__":
    main()
