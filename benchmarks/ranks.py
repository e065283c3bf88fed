"""The speed of two single-thread ranks beside one, on the same batches."""

import argparse
from pathlib import Path

from common import hardware, step_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--parallel", nargs="+", default=["ddp", "fsdp"])
    arguments = parser.parse_args()
    print(hardware(), flush=True)
    command = ["causal", arguments.text, "--model.layers", 4, "--model.width", 256, "--vocab-size", 2048]
    command += ["--data.length", 256, "--batch-tokens", 8192, "--budget", "7steps", "--device", "cpu"]
    for _ in range(arguments.rounds):
        alone = step_seconds(*command, OMP_NUM_THREADS="1")
        for kind in arguments.parallel:
            two = step_seconds(*command, "--processes", 2, "--parallel", kind, OMP_NUM_THREADS="1")
            print(
                f"{kind}: a step takes {alone:.3f} s on one rank and {two:.3f} s on two: {alone / two:.2f} x",
                flush=True,
            )


if __name__ == "__main__":
    main()
