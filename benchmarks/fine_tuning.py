"""GPT-2's loss on llm.c's validation shard, and the time of a fine-tuning step beside a plain transformers loop."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import LMKILN, hardware, measure
from transformers import AutoModelForCausalLM

MODEL, ROWS, LENGTH, STEPS, UNTIMED = "openai-community/gpt2", 4, 64, 12, 2


def plain_steps(shard):
    ids = torch.from_numpy(np.fromfile(shard, "<u2", offset=1024).astype(np.int64))
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    optimizer, seconds = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), []
    for rows in ids[: STEPS * ROWS * LENGTH].view(STEPS, ROWS, LENGTH):
        started = time.perf_counter()
        model(rows, labels=rows, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    return seconds[UNTIMED:]


def lmkiln_steps(shard, valid, run):
    options = ["--batch-tokens", ROWS * LENGTH, "--data.length", LENGTH, "--budget", f"{STEPS}steps", "--device", "cpu"]
    command = [*LMKILN, "train", "causal", shard, "--valid", valid, "--base", MODEL, *options, "--out", run, "--json"]
    summary = json.loads(measure(command, run.with_suffix(".out")).stdout)
    print(f"lmkiln's validation loss: {summary['initial_valid_loss']:.3f} before, {summary['valid_loss']:.3f} after")
    rows = map(json.loads, (run / "metrics.jsonl").read_bytes().splitlines())
    return list(np.diff([row["seconds"] for row in rows])[UNTIMED - 1 :])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="llm.c's tiny_shakespeare_train.bin")
    parser.add_argument("valid", type=Path, help="llm.c's tiny_shakespeare_val.bin")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    print(hardware(), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        work, reading = Path(scratch), ["--data.limit", 1281, "--data.length", LENGTH]
        scores = measure([*LMKILN, "evaluate", MODEL, arguments.valid, *reading, "--json"], work / "out")
        print(f"loss on the first 20 rows: {json.loads(scores.stdout)['loss']:.6f}", flush=True)
        for number in range(arguments.rounds):
            ours = statistics.median(lmkiln_steps(arguments.train, arguments.valid, work / f"run-{number}"))
            plain = statistics.median(plain_steps(arguments.train))
            print(f"median step: lmkiln {ours:.2f} s, plain loop {plain:.2f} s", flush=True)


if __name__ == "__main__":
    main()
