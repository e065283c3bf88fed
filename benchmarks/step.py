"""A decoder's step on the CPU: as a share of the machine's fp32 matrix-multiply rate, and beside a busy process."""

import argparse
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import torch
from common import hardware, spread
from turns import suspended_run

from lmkiln.util.machine import keep_freed_memory

VOCABULARY, LENGTH = 2048, 256


def multiply_rate():
    """FLOP/s: the median over a third of a second, at the size that does best."""
    rates = []
    for size in (512, 1024, 2048):
        matrix, times = torch.randn(size, size), []
        while sum(times) < 1 / 3:
            started = time.perf_counter()
            matrix @ matrix
            times.append(time.perf_counter() - started)
        rates.append(2 * size**3 / statistics.median(times))
    return max(rates)


def decoder(text, layers, width, batch):
    shape = ["--model.layers", layers, "--model.width", width, "--vocab-size", VOCABULARY, "--data.length", LENGTH]
    return ["causal", text, *shape, "--batch-tokens", batch, "--budget", "20000steps", "--device", "cpu"]


def share_of_the_rate(text, rounds):
    """Only the model's own products count, with half of each attention square. The time is the whole step's."""
    layers, width, batch, precisions = 4, 256, 4096, ("auto", "fp32")
    flops = 6 * batch * width * (layers * (11.5 * width + LENGTH) + VOCABULARY)
    with ExitStack() as stack:
        command = [*decoder(text, layers, width, batch), "--precision"]
        runs = [stack.enter_context(suspended_run(*command, precision)) for precision in precisions]
        rates = [[multiply_rate(), *(flops / run.step_seconds(2) for run in runs)] for _ in range(rounds)]
    print(f"GFLOP/s of fp32 products: {spread([peak / 1e9 for peak, *_ in rates], '.0f')}")
    for index, precision in enumerate(precisions, 1):
        print(f"Share with --precision {precision}: {spread([row[index] / row[0] for row in rates], '.0%')}")


def beside_a_busy_process(text, rounds):
    def settled_step(run):
        run.step_seconds(10)  # A run takes a quarter of a second to notice a change.
        return run.step_seconds(15)

    shares = []
    with suspended_run(*decoder(text, 2, 128, 2048)) as run:
        for _ in range(rounds):
            alone = settled_step(run)
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
                try:
                    shares.append(alone / settled_step(run))
                finally:
                    neighbour.kill()
    print(f"Speed beside a busy process: {spread(shares, '.0%')}", flush=True)


def main():
    parts = {"rate": share_of_the_rate, "neighbour": beside_a_busy_process}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    print(hardware(), flush=True)
    keep_freed_memory()
    for part in arguments.parts:
        parts[part](arguments.text, arguments.rounds)


if __name__ == "__main__":
    main()
