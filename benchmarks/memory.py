"""Compares the plan's estimate of memory with a real run's peak, on the CPU under Linux.

    python benchmarks/memory.py book.txt --base HuggingFaceTB/SmolLM2-135M-Instruct

Each case takes two steps in a process of its own, and saves its model. The peak is that process's resident memory
beyond what it held once the libraries were loaded. Until the model is built, pages of the base's files are left out:
the system drops those when it needs the room. It exits with status 1 if an estimate is off by over 20%.
"""

import argparse
import multiprocessing
import sys
import tempfile
import threading
import time
from pathlib import Path

from common import hardware

import lmkiln
from lmkiln.devices.device import Device
from lmkiln.training import startup
from lmkiln.util import machine
from lmkiln.util.files import read_json

LORA = {"lora.rank": 16}
# Each has its options, and the memory that the plan may use as a multiple of the base's size in fp32.
CASES = {
    "lora": (LORA, None),
    "lora-tight": (LORA, 2.9),
    "lora-4-bits": (LORA | {"lora.bits": 4}, None),
    "lora-4-bits-tight": (LORA | {"lora.bits": 4}, 1.6),
    "full": ({}, None),
}


def resident():
    """Returns the process's own bytes, and those with its mapped files."""
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return [1024 * int(fields[name].split()[0]) for name in ("RssAnon", "VmRSS")]


def run_case(arguments, name, folder, results):
    options, room = CASES[name]
    machine.keep_freed_memory()  # As a worker does.
    if room:
        Device.memory = lambda _: round(room * 4 * arguments.parameters)
    peaks = []
    start = []
    is_built = threading.Event()

    def watch():
        while True:
            side = int(is_built.is_set())
            peaks.append(resident()[side] - start[side])
            time.sleep(0.01)

    def after(function, then):
        return lambda *given, **named: (function(*given, **named), then())[0]

    def begin():
        start.extend(resident())
        threading.Thread(target=watch, daemon=True).start()

    startup.start_setup = after(startup.start_setup, begin)
    startup.memory.fit_micro_batch = after(startup.memory.fit_micro_batch, is_built.set)
    valid = folder / "valid.txt"
    valid.write_text("A short text, so that validation takes no time.", encoding="utf-8")
    sizes = {"data.length": arguments.length, "batch_tokens": arguments.tokens, "budget": f"{arguments.steps}steps"}
    place = {"base": arguments.base, "valid": valid, "out": folder / name, "device": "cpu", "launcher": "inline"}
    lmkiln.train("causal", arguments.text, **place, **sizes, **options, precision=arguments.precision)
    results.put((read_json(folder / name / "plan.json")["setup"], max(peaks)))


def count_parameters(base):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base)).num_parameters()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=1024, help="in a step")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--precision", default="auto")
    arguments = parser.parse_args()
    arguments.parameters = count_parameters(arguments.base)
    import bitsandbytes  # noqa: F401 - These count as libraries, and not as the run's memory.
    import peft  # noqa: F401

    print(hardware())
    context = multiprocessing.get_context("fork")
    errors = []
    for name in arguments.cases:
        with tempfile.TemporaryDirectory() as folder:
            results = context.SimpleQueue()
            process = context.Process(target=run_case, args=(arguments, name, Path(folder), results))
            process.start()
            process.join()
            if process.exitcode:
                sys.exit(f"{name} failed")
        setup, peak = results.get()
        errors.append(setup["memory"] / peak - 1)
        passes = f"{setup['micro_batch_tokens']} tokens a pass" + ", recomputed" * setup["recompute_activations"]
        print(
            f"{name}: frozen in {setup['frozen']}, {setup['precision']}, {passes}. "
            f"Estimate {setup['memory'] / 1e6:,.0f} MB, peak {peak / 1e6:,.0f} MB, {errors[-1]:+.0%}",
            flush=True,
        )
    sys.exit(max(map(abs, errors)) > 0.2)


if __name__ == "__main__":
    main()
