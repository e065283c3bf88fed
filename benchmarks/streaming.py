"""The CPU time that one rank and four spend on a stream: reading, tokenizing and passing on its shards.

    python benchmarks/streaming.py BOOKS/ --tokenizer openai-community/gpt2

Each rank is a process that goes through every shard, as in training, with no model. The target is a ratio of 1.3.
"""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

import torch
from common import hardware

from lmkiln.config.options import CleanOptions, ReadOptions
from lmkiln.data.batching.stream import TokenStream
from lmkiln.data.preparing.hold_out import HoldOut
from lmkiln.data.preparing.shards import Sharder
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.tokenizers.factory import named_tokenizer
from lmkiln.distributed.group import Group
from lmkiln.distributed.ranks import RankInfo
from lmkiln.distributed.shared_streams import share_streams
from lmkiln.util.events import Reporter


def one_rank(rank, size, folder, source, tokenizer_name):
    reporter = Reporter()
    tokenizer = named_tokenizer(tokenizer_name, reporter)
    sharder = Sharder(Corpus.find([source], ReadOptions(), reporter), tokenizer, CleanOptions(), HoldOut())
    stream = TokenStream(sharder, Path(folder) / "index.jsonl", record=False)
    group = Group(RankInfo(rank, size, rank, size, notes=folder))
    group.join(torch.device("cpu"), reporter)
    share_streams([stream], tokenizer, group)
    group.barrier()
    started = time.process_time()
    number = 0
    while stream.shard(number):
        number += 1
        group.barrier()
    group.barrier()
    seconds = group.numbers([time.process_time() - started]).ravel()
    if not rank:
        (Path(folder) / "seconds").write_text(" ".join(f"{each:.2f}" for each in seconds))
    group.barrier()


def seconds_of(size, source, tokenizer):
    with tempfile.TemporaryDirectory() as folder:
        start = multiprocessing.get_context("spawn").Process
        ranks = [start(target=one_rank, args=(rank, size, folder, source, tokenizer)) for rank in range(size)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        return list(map(float, (Path(folder) / "seconds").read_text().split()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    arguments = parser.parse_args()
    print(hardware(), flush=True)
    one, four = (seconds_of(size, arguments.source, arguments.tokenizer) for size in (1, 4))
    print(f"One rank: {one[0]} s. Four: {four}, or {sum(four) / one[0]:.2f} times as much.")


if __name__ == "__main__":
    main()
