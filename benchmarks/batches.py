"""How long one rank takes to build its share of a step's batch, beside a fifth of an H100's estimated pass.

    python benchmarks/batches.py

It needs no GPU and no data: the text is made up, and is prepared in a temporary folder. Each figure is the process's
CPU time for a step of 65,536 tokens a GPU, as the mean of 120 steps, so that sorting each window of examples by length
is included. Other work on the machine slows even CPU time, so the best of three rounds counts.
It exits with status 1 if a row misses its limit.
"""

import argparse
import json
import os
import string
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
from common import hardware

from lmkiln.config.loader import build
from lmkiln.config.plan import Plan, Stage
from lmkiln.data.preparing.preparation import Preparation
from lmkiln.tasks import TASKS, AllOptions
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.util import machine
from lmkiln.util.events import Reporter

TOKENS_A_GPU, STEPS, ROUNDS = 65536, 120, 3
MOST_BYTES_IN_MEMORY = 32_000_000  # Of a store's ids.
TEXT = {"data.sources": ["small.en"], "data.documents": "line"}
SMALL, LARGE = ({"source": [f"{name}.en"], "target": [f"{name}.de"]} for name in ("small", "large"))

# A name, the task, its options, the lengths of a block and of a row, and the limit in milliseconds.
ROWS = [
    ("causal, rows of 1,024", "causal", TEXT, 1024, 1024, 12),
    ("masked, rows of 128", "masked", TEXT, 128, 128, 10),
    ("masked, rows of 32", "masked", TEXT, 32, 32, 10),
    ("masked, 128 cut to 32, 80/10/10", "masked", TEXT | {"mask.split": "80/10/10"}, 128, 32, 10),
    ("seq2seq, in memory", "seq2seq", SMALL, 256, 256, 4.6),
    ("seq2seq, ids over 32 MB", "seq2seq", LARGE, 256, 256, 4.6),
]
WITHOUT_LIMITS = [
    ("classify", "classify", {"data.sources": ["labelled.csv"]}, 128, 128, None),
    ("chat", "chat", {"data.sources": ["chats.jsonl"]}, 1024, 1024, None),
    ("denoise", "denoise", TEXT | {"language": "en"}, 256, 256, None),
    ("simplify", "simplify", {"source": ["few.en"], "target": ["few.txt"], "control.parser": "none"}, 256, 256, None),
]


def write_lines(name, lines):
    Path(name).write_text("".join(line + "\n" for line in lines), encoding="utf-8")


def write_data(large_pairs):
    """Pairs of about 15 tokens a side, as in Multi30k. Short examples cost the most for each token."""
    random = np.random.default_rng(0)
    words = ["".join(random.choice(list(string.ascii_lowercase), random.integers(2, 7))) for _ in range(1000)]

    def sentences(lengths):
        chosen = [words[number] for number in random.integers(0, len(words), lengths.sum()).tolist()]
        return [" ".join(chosen[end - length : end]) for end, length in zip(lengths.cumsum(), lengths, strict=True)]

    for name, count in (("large", large_pairs), ("small", 150_000)):
        lengths = random.integers(5, 24, count)
        sources, targets = sentences(lengths), sentences(lengths + random.integers(-3, 4, count))
        write_lines(f"{name}.en", sources)
        write_lines(f"{name}.de", targets)
    write_lines("few.en", sources[:30_000])
    write_lines("few.txt", targets[:30_000])
    write_lines("labelled.csv", ["text,label", *(f"{text},{len(text) % 3}" for text in sources)])
    turns = zip(sources[:5000], sentences(random.integers(20, 300, 5000)), strict=True)
    chats = [[{"role": "user", "content": asked}, {"role": "assistant", "content": reply}] for asked, reply in turns]
    write_lines("chats.jsonl", [json.dumps({"messages": messages}) for messages in chats])


def prepared(kind, given):
    options = build(AllOptions, {"task": kind, "vocab_size": 4096}, given)
    task = PreparedTask(TASKS[kind], Preparation(options, None, Path(tempfile.mkdtemp(dir=".")), None, Reporter()))
    if given is LARGE and task.data.tokens * task.data.tokenizer.dtype.itemsize <= MOST_BYTES_IN_MEMORY:
        sys.exit("The large store's ids fit in memory. Raise --large-pairs.")
    return task


def measure(task, block_length, length, gpus, opened):
    """For the last rank: the mean and longest step in milliseconds, and the files opened in a step."""
    tokens, per_block = gpus * TOKENS_A_GPU, block_length
    if counts := task.recipe.traits().row_lengths:
        per_block = np.average(list(counts), weights=list(counts.values()))
    stages = [Stage(start=0, tokens=tokens, length=length)]
    plan = Plan.model_construct(block_length=block_length, tokens_per_block=per_block, stages=stages)
    position, seconds = 0, []
    opened.clear()
    for _ in range(STEPS):
        started = time.process_time()
        blocks = task.batches.blocks_in_step(plan, position, tokens)
        share = task.batches.batch_for_rank(plan, position, blocks, length, gpus - 1, gpus)
        seconds.append(time.process_time() - started)
        assert share.targets
        position += blocks
    return 1000 * np.mean(seconds), 1000 * max(seconds), len(opened) / STEPS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--all", action="store_true", help="also the tasks that have no limit")
    parser.add_argument("--large-pairs", type=int, default=700_000, help="from 1,150,000, the index is on disk too")
    arguments = parser.parse_args()
    machine.keep_freed_memory()  # As a worker does.
    opened, missed = [], 0
    sys.addaudithook(lambda event, details: opened.append(details) if event == "open" else None)
    print(f"{hardware()}\n{'':<32}{'GPUs':>5}{'ms a step':>11}{'limit':>7}{'longest':>9}{'opens a step':>14}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, chdir(folder):
        os.environ["LMKILN_CACHE"] = str(Path(folder) / "cache")
        write_data(arguments.large_pairs)
        for name, kind, given, block_length, length, limit in ROWS + WITHOUT_LIMITS * arguments.all:
            for gpus in (1, 8):
                tasks = (prepared(kind, given) for _ in range(ROUNDS if limit else 1))
                mean, longest, opens = min(measure(task, block_length, length, gpus, opened) for task in tasks)
                # Each shard is opened once, and a step has at least 64 blocks.
                misses = limit is not None and (mean >= limit or opens > 8)
                missed += misses
                figures = f"{gpus:>5}{mean:>11.1f}{limit or '':>7}{longest:>9.1f}{opens:>14.2f}"
                print(f"{name:<32}{figures}{'  MISSED' * int(misses)}", flush=True)
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
