"""The peer for preparing data: `datasets.map` tokenizes the lines of text files, then groups them into blocks."""

import argparse
import time
from itertools import chain
from pathlib import Path

import datasets
from transformers import AutoTokenizer

BLOCK = 256


def group(examples):
    ids = list(chain.from_iterable(examples["input_ids"]))
    return {"input_ids": [ids[start : start + BLOCK] for start in range(0, len(ids) - BLOCK + 1, BLOCK)]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("tokenizer")
    parser.add_argument("cache")
    parser.add_argument("--processes", type=int, help="without it, the tokenizer uses its own threads")
    parser.add_argument("--sample-by", default="line", choices=["line", "paragraph", "document"])
    arguments = parser.parse_args()
    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)

    started = time.monotonic()  # Imports are free.
    files = sorted(map(str, arguments.text.iterdir()))
    data = datasets.Dataset.from_text(files, cache_dir=arguments.cache, sample_by=arguments.sample_by)
    mapping = {"batched": True, "num_proc": arguments.processes}
    data = data.map(
        lambda batch: tokenizer(batch["text"], return_attention_mask=False), remove_columns="text", **mapping
    )
    data.map(group, **mapping)
    print(time.monotonic() - started)


if __name__ == "__main__":
    main()
