"""Trains each kind of task with --device xla, and compares it with the CPU. Run it in an environment with the xla
extra; without a TPU, with PJRT_DEVICE=CPU CPU_NUM_DEVICES=2."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch_xla.debug.metrics
import torch_xla.distributed.spmd
import torch_xla.runtime
import transformers
from common import LMKILN, read_lines

import lmkiln
from lmkiln.training.loop import Trainer

STEPS = 12
CASES = {
    "causal": ("causal", {"data.length": 32, "micro_batch_tokens": 128}),
    "tied": ("causal", {"data.length": 32, "model.set": {"tie_word_embeddings": True}}),
    "masked": ("masked", {"data.length": 32}),
    "classify": ("classify", {}),
    "chat": ("chat", {"data.length": 64}),
    "seq2seq": ("seq2seq", {}),
}


def watch_steps():
    """Notes how many graphs each step compiles, and whether the ids were split between the cores."""
    compiled, split, step, mark = [], [], Trainer.step, torch_xla.distributed.spmd.mark_sharding

    def count():
        return (torch_xla.debug.metrics.metric_data("CompileTime") or [0])[0]

    def counted_step(trainer):
        before, row = count(), step(trainer)
        compiled.append(count() - before)
        return row

    def noted_mark(tensor, *arguments):
        result = mark(tensor, *arguments)
        split.append(torch_xla._XLAC._get_xla_sharding_spec(tensor))
        return result

    Trainer.step, torch_xla.distributed.spmd.mark_sharding = counted_step, noted_mark
    return compiled, split


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    arguments = parser.parse_args()
    lines = [line[:40] for line in read_lines(arguments.text) if line.strip()][:600]
    compiled, split = watch_steps()
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        rows = ({"text": x, "label": int(":" in x), "input": x, "output": x.upper()} for x in lines)
        (data := work / "data.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
        for name in arguments.cases:
            task, options = CASES[name]
            options |= {
                "model.layers": 1,
                "model.width": 32,
                "model.dropout": 0,
                "batch_tokens": 256,
                "precision": "fp32",
            }
            losses = {}
            for device in ("xla", "cpu"):
                run = work / f"{name}-{device}"
                summary = lmkiln.train(
                    task, data, **options, device=device, budget=f"{STEPS}steps", launcher="inline", out=run
                )
                losses[device] = [json.loads(line)["loss"] for line in read_lines(run / "metrics.jsonl")] + [
                    summary["valid_loss"]
                ]
            graphs, compiled[:] = compiled[:STEPS], []
            gap = max(abs(a - b) for a, b in zip(*losses.values(), strict=True))
            print(f"{name}: losses within {gap:.1e} of the CPU's; graphs compiled in each step: {graphs}", flush=True)
            assert gap < 5e-3 and not any(graphs[2:])
            if name == "tied":
                model = transformers.AutoModelForCausalLM.from_pretrained(work / "tied-xla/model")
                assert model.lm_head.weight is model.model.embed_tokens.weight
                on_xla, on_cpu = (lmkiln.evaluate(work / f"tied-{x}", data)["loss"] for x in ("xla", "cpu"))
                assert abs(on_xla - on_cpu) < 5e-3
        cores = torch_xla.runtime.global_runtime_device_count()
        assert cores == 1 or (split and all(f"devices=[{cores},1]" in each for each in split))
        print(f"Rows were split between {cores} cores.")

        # Under torchrun, XLA's all-reduce would silently do nothing.
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
        command = [
            *torchrun,
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
            *LMKILN[1:],
            "train",
            "causal",
            data,
            "--device",
            "xla",
        ]
        refused = subprocess.run([*command, "--out", work / "refused"], capture_output=True, text=True)
        assert refused.returncode and "One process uses all of its cores" in refused.stderr, refused.stderr
        print("Several processes are refused.")


if __name__ == "__main__":
    main()
