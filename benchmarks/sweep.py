"""How far the automatic plan is from the best of its neighbours, at one time budget.

Each neighbour changes one choice, and lets the rules derive the others. Stock transformers judges every model.
"""

import argparse
import json
import statistics
import sysconfig
import tempfile
from collections import defaultdict
from pathlib import Path

import judge
from common import hardware, read_file, spread

import lmkiln
from lmkiln.util.machine import keep_freed_memory

WIDTHS = (64, 96, 128, 192, 256, 320, 384, 512, 640, 768, 1024)


def python_library(folder):
    """Every twentieth of its modules is held out."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = sorted(path for path in root.rglob("*.py") if "site-packages" not in path.relative_to(root).parts)
    for number, path in enumerate(paths):
        text = path.read_text(encoding="utf-8", errors="ignore")
        (folder / ("train" if number % 20 else "valid") / f"{number}.txt").write_text(text, encoding="utf-8")


def corpus_folder(name, scratch):
    if Path(name).is_dir():
        return Path(name)
    for part in ("train", "valid"):
        (scratch / part).mkdir()
    if name == "python":
        python_library(scratch)
    else:
        text = read_file(name)
        for part, share in (("train", text[: -len(text) // 10]), ("valid", text[-len(text) // 10 :])):
            (scratch / part / "text.txt").write_text(share, encoding="utf-8")
    return scratch


def neighbours(plan):
    shape, rates = plan["model"], plan["optimizer"]
    batch, place = max(stage["tokens"] for stage in plan["stages"]), WIDTHS.index(shape["width"])

    def scaled_rates(factor):
        return {"optimizer": {name: factor * rates[name] for name in ("matrix_lr", "embedding_lr", "output_lr")}}

    return {
        **({"narrower": {"model": {"width": WIDTHS[place - 1]}}} if place else {}),
        "wider": {"model": {"width": WIDTHS[place + 1]}},
        "deeper": {"model": {"width": shape["width"], "layers": shape["layers"] + 1}},
        "smaller-vocabulary": {"vocab_size": shape["vocab_size"] // 2},
        "larger-vocabulary": {"vocab_size": shape["vocab_size"] * 2},
        "smaller-batch": {"batch_tokens": batch // 2},
        "larger-batch": {"batch_tokens": batch * 2},
        "lower-rates": scaled_rates(0.6),
        "higher-rates": scaled_rates(1.6),
        "shorter-rows": {"data": {"length": plan["block_length"] // 2}},
        "longer-rows": {"data": {"length": plan["block_length"] * 2}},
        "more-dropout": {"model": {"dropout": shape["dropout"] + 0.1}},
    }


def trial(name, folder, run, budget, options):
    """The rules choose checkpoints on text that they hold out of the training text, so the judge's is unseen."""
    summary = lmkiln.train("causal", folder / "train", budget=budget, out=run, launcher="inline", **options)
    plan = json.loads((run / "plan.json").read_text(encoding="utf-8"))
    score, shape = judge.bits_per_byte(run / "model", folder / "valid"), plan["model"]
    print(
        f"{score:.3f} bits per byte  {name}: {shape['layers']} x {shape['width']}, vocabulary {shape['vocab_size']}, "
        f"batch {plan['stages'][-1]['tokens']}, dropout {shape['dropout']}, {summary['tokens'] / 1e6:.2f}M tokens",
        flush=True,
    )
    return score, plan


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="a folder with train/ and valid/; a text file; or python, for its own library")
    parser.add_argument("budget")
    parser.add_argument("--only", nargs="*", help="names of neighbours")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="a round for each; medians are compared")
    arguments = parser.parse_args()
    print(hardware(), flush=True)
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        folder, scores, choices = corpus_folder(arguments.corpus, Path(scratch)), defaultdict(list), None

        def scored_plan(name, seed, options):
            run = Path(scratch) / f"{name}-{seed}"
            score, plan = trial(name, folder, run, arguments.budget, options | {"seed": seed})
            scores[name].append(score)
            return plan

        for seed in arguments.seeds:
            plan = scored_plan("automatic", seed, {})
            choices = choices or neighbours(plan)
            for name in choices if arguments.only is None else arguments.only:
                scored_plan(name, seed, choices[name])
    medians = {name: statistics.median(found) for name, found in scores.items()}
    for name in sorted(medians, key=medians.get):
        print(f"{spread(scores[name], '.3f')}  {name}")
    behind = medians["automatic"] / min(medians.values()) - 1
    print(f"The automatic plan is {behind:.1%} behind the best of {len(scores)}.")


if __name__ == "__main__":
    main()
