"""A decoder's step on the CPU: as a share of the machine's fp32 matrix-multiply rate, and beside a busy process."""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from common import hardware, step_seconds

from lmkiln.machine import keep_freed_memory

VOCABULARY, LENGTH = 2048, 256


def multiply_rate():
    """FLOP/s: the median over a second, at the size that does best."""
    rates = []
    for size in (512, 1024, 2048):
        matrix, times = torch.randn(size, size), []
        while sum(times) < 1:
            started = time.perf_counter()
            matrix @ matrix
            times.append(time.perf_counter() - started)
        rates.append(2 * size**3 / statistics.median(times))
    return max(rates)


def decoder(text, layers, width, batch, steps):
    shape = ["--model.layers", layers, "--model.width", width, "--vocab-size", VOCABULARY, "--data.length", LENGTH]
    return ["causal", text, *shape, "--batch-tokens", batch, "--budget", f"{steps}steps", "--device", "cpu"]


def share_of_the_rate(text):
    """Only the model's own products count, with half of each attention square. The time is the whole step's."""
    layers, width, batch = 4, 256, 4096
    flops = 6 * batch * width * (layers * (11.5 * width + LENGTH) + VOCABULARY)
    for precision in ("auto", "fp32"):
        before = multiply_rate()
        rate = flops / step_seconds(*decoder(text, layers, width, batch, 16), "--precision", precision)
        peak = (before + multiply_rate()) / 2
        print(f"--precision {precision}: {rate / 1e9:.0f} of {peak / 1e9:.0f} GFLOP/s, {rate / peak:.0%}", flush=True)


def beside_a_busy_process(text):
    command = decoder(text, 2, 128, 2048, 150)
    alone = step_seconds(*command, average=statistics.mean)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            beside = step_seconds(*command, average=statistics.mean)
        finally:
            neighbour.kill()
    print(f"{alone * 1e3:.0f} ms alone, {beside * 1e3:.0f} ms beside it: {alone / beside:.0%} of the speed", flush=True)


def main():
    parts = {"rate": share_of_the_rate, "neighbour": beside_a_busy_process}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(hardware(), flush=True)
    keep_freed_memory()
    for part in arguments.parts * arguments.rounds:
        parts[part](arguments.text)


if __name__ == "__main__":
    main()
