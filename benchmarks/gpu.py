"""On one GPU: each kind of model's losses against the CPU's, and its speed beside the transformers Trainer's.

It makes up its text, and downloads nothing. The Trainer gets the same stock model and the same tokens a step, with
bf16, fused AdamW and its batches ready-made. With `--device cpu --small`, it tries itself out where there is no GPU.
"""

import argparse
import gc
import json
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import transformers
from common import metrics_of

import lmkiln

LLMC_TOKENS_A_SECOND, LOSS_TOLERANCE, STEPS = 465_000, 0.03, 12
# The decoder has GPT-2's 124M parameters.
DECODER = {"layers": 12, "width": 768, "set": {"intermediate_size": 2048, "tie_word_embeddings": True}}
KINDS = {
    "causal": {"model": DECODER, "length": 1024, "rows": 128, "vocab_size": 50304},
    "masked": {"model": {"layers": 12, "width": 768}, "length": 128, "rows": 512, "vocab_size": 32768},
    "seq2seq": {"model": {"layers": 6, "width": 512}, "length": 64, "rows": 512, "vocab_size": 32768},
}
SMALL = {"model": {"layers": 2, "width": 64}, "length": 64, "rows": 16, "vocab_size": 512}
CLASSES = {"causal": "AutoModelForCausalLM", "masked": "AutoModelForMaskedLM", "seq2seq": "AutoModelForSeq2SeqLM"}
PEER_TOKENS_AT_ONCE = 32768


def made_up_data(folder, lines):
    """Lines of 30 words whose frequencies follow Zipf's law. A line's translation is its words backwards."""
    random = np.random.default_rng(0)
    words = np.array(["".join(map(chr, random.integers(97, 123, 6))) for _ in range(lines // 2)])
    rows = words[(len(words) ** random.random((lines, 30))).astype(int) - 1].tolist()
    folder.mkdir()
    for name, step in (("text.en", 1), ("text.de", -1)):
        (folder / name).write_text("\n".join(" ".join(row[::step]) for row in rows), encoding="utf-8")
    return folder


def train(task, data, size, out, **options):
    """In this process, which saves importing the libraries each time."""
    pairs = {"source": data / "text.en", "target": data / "text.de"} if task == "seq2seq" else {}
    tokens = size["rows"] * size["length"] * (2 if pairs else 1)
    options |= {"batch_tokens": tokens, "data": {"length": size["length"]}, "vocab_size": size["vocab_size"], **pairs}
    options |= {"model": {**size["model"], "dropout": 0}, "budget": f"{STEPS}steps", "processes": 1}
    lmkiln.train(task, *([] if pairs else [data / "text.en"]), **options, launcher="inline", out=out)
    return metrics_of(out)


class StepTimes(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *_, **__):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())


def trainer_rate(task, size, run, device):
    config = transformers.AutoConfig.from_pretrained(run / "model", sparse_prediction=True, use_cache=False)
    model = getattr(transformers, CLASSES[task]).from_config(config)
    rows = min(size["rows"], PEER_TOKENS_AT_ONCE // size["length"])
    ids = torch.randint(10, config.vocab_size, (rows, size["length"]))
    labels = ids.masked_fill(torch.rand(ids.shape) > 0.3, -100) if task == "masked" else ids
    settings = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": size["rows"] // rows}
    settings |= {"bf16": device != "cpu", "use_cpu": device == "cpu", "optim": "adamw_torch_fused", "max_steps": STEPS}
    settings |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "remove_unused_columns": False}
    arguments, clock = transformers.TrainingArguments(str(run / "peer"), **settings), StepTimes()
    if arguments.n_gpu > 1:
        sys.exit("Set CUDA_VISIBLE_DEVICES to one GPU: the Trainer would use them all.")
    ready, indices = {"input_ids": ids, "labels": labels}, list(range(STEPS * size["rows"]))
    transformers.Trainer(model, arguments, lambda _: dict(ready), indices, callbacks=[clock]).train()
    seconds = statistics.median(later - earlier for earlier, later in pairwise(clock.times))
    return size["rows"] * size["length"] * (2 if task == "seq2seq" else 1) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--tasks", nargs="+", choices=KINDS, default=list(KINDS))
    arguments = parser.parse_args()
    device, started, results = arguments.device, time.monotonic(), []
    if device != "cpu" and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. See `lmkiln doctor`.")
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        little = made_up_data(work / "little", 2000)
        much = little if arguments.small else made_up_data(work / "much", 120_000)
        for task in arguments.tasks:
            # As in a long run: that compiles wherever the batches have one shape.
            fast = {"device": device, "compile": True if task != "seq2seq" and device != "cpu" else None}
            exact = train(task, little, SMALL, work / f"{task}-exact", device="cpu", precision="fp32")
            found = train(task, little, SMALL, work / f"{task}-found", **fast)
            difference = max(abs(a["loss"] / b["loss"] - 1) for a, b in zip(found, exact, strict=True))
            size = SMALL if arguments.small else KINDS[task]
            rows = train(task, much, size, run := work / task, **fast)
            rate = statistics.median(
                (b["tokens"] - a["tokens"]) / (b["seconds"] - a["seconds"]) for a, b in pairwise(rows[2:])
            )
            gc.collect()
            torch.cuda.empty_cache()
            peer = trainer_rate(task, size, run, device)
            parameters = json.loads((run / "plan.json").read_bytes())["model"]["parameters"]
            results.append((task, parameters, difference, rate, peer))
    print(torch.cuda.get_device_name() if device != "cpu" else "CPU", f"in {time.monotonic() - started:.0f} s")
    for task, parameters, difference, rate, peer in results:
        llmc = f", {rate / LLMC_TOKENS_A_SECOND:.2f} x llm.c's on an H100" * (task == "causal" and not arguments.small)
        print(
            f"{task}, {parameters / 1e6:.1f}M parameters: losses within {difference:.2%} of the CPU's; "
            f"{rate:,.0f} tokens a second, {rate / peer:.2f} x the Trainer's {peer:,.0f}{llmc}"
        )
    if not all(difference <= LOSS_TOLERANCE for _, _, difference, _, _ in results):
        sys.exit(f"The losses differ from the CPU's by more than {LOSS_TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
