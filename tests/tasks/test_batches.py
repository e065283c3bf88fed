"""A step's batch is the same in every version, and for any number of ranks.

Stored runs resume into these batches, so the digests must never change. They were made by the code of commit c1fc0b0.
Running this file prints today's, for adding a new task's.
"""

import hashlib
import json
import random
import tempfile
from contextlib import chdir
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, reviews, sentences, write_lines, write_pairs
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import lmkiln
from lmkiln.config.loader import build
from lmkiln.config.plan import Plan, Stage
from lmkiln.data.preparing import example_store, example_writer
from lmkiln.data.preparing import shards as sharding
from lmkiln.data.preparing.preparation import Preparation
from lmkiln.data.tokenizers import factory
from lmkiln.data.tokenizers.chat_template import FIRST_TEMPLATE
from lmkiln.tasks import TASKS, AllOptions
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.tasks.recipe import Recipe
from lmkiln.tasks.spec import TaskSpec
from lmkiln.tasks.text_batches import TextBatches
from lmkiln.util.events import Reporter

DIGESTS = ROOT / "tests" / "stored" / "batches.json"


class Combining(lmkiln.Task):
    """Each row depends on the whole step's blocks."""

    def rows(self, blocks, keys, length):
        order = np.random.default_rng(keys[0]).permutation(len(blocks))
        rows = [blocks[number][: length - place % 3] for place, number in enumerate(order)]
        return lmkiln.Batch.of(rows, rows)


class CausalWithOwnRows(TASKS["causal"].task):
    rows = Combining.rows


class MaskedWithOwnRows(TASKS["masked"].task):
    rows = Combining.rows


class ReversedBatches(TASKS["seq2seq"].batches):
    def batch_for_rank(self, plan, position, blocks, length, rank, ranks):
        whole = super().batch_for_rank(plan, position, blocks, length, 0, 1)
        return whole.rows(slice(None, None, -1)).share(rank, ranks)


TEXT = {"data.sources": ["a.txt"], "data.documents": "line"}
MIXED = TEXT | {"data.sources": ["a.txt", "b.txt"], "data.weights": [0.7, 0.2]}
BERT = {"tokenizer": "bert", "mask.split": "80/10/10"}
PAIRS = {"source": ["train.en", "train.en"], "target": ["train.de", "train.fr"]}
REVIEWS = {"data.sources": ["a.csv", "b.csv"], "data.weights": [0.3, 1]}
CASES = {
    "causal": ("causal", TEXT),
    "causal, in order": ("causal", TEXT | {"data.shuffle": False}),
    "causal, mixed": ("causal", MIXED),
    "causal, streamed": ("causal", MIXED | {"data.stream": True}),
    "causal, token file": ("causal", {"data.sources": ["tokens.bin"], "data.format": "uint16"}),
    "masked": ("masked", TEXT),
    "masked, streamed": ("masked", TEXT | {"data.stream": True}),
    "masked, whole words": ("masked", MIXED | {"mask.whole_word": True, "seed": 2**40 + 1}),
    "masked, BERT's": ("masked", TEXT | BERT),
    "masked, a record a row": ("masked", TEXT | BERT | {"data.pack": False}),
    "classify": ("classify", REVIEWS),
    "classify, in order": ("classify", REVIEWS | {"data.shuffle": False}),
    "classify, pairs": ("classify", {"data.sources": ["pairs.csv"], "tokenizer": "bert"}),
    "chat": ("chat", {"data.sources": ["chats.jsonl"], "data.length": 96}),
    "seq2seq": ("seq2seq", PAIRS),
    "seq2seq, cut sources": ("seq2seq", {"source": ["a.txt"], "target": ["short.txt"], "data.length": 45}),
    "denoise": ("denoise", PAIRS | TEXT | {"language": "en"}),
    "denoise, spans": ("denoise", TEXT | {"noise.kind": "span", "data.length": 32}),
    "simplify": ("simplify", {"source": ["a.txt"], "target": ["short.txt"], "control.parser": "none"}),
    "own rows": (TaskSpec(Combining, TextBatches, Recipe), TEXT),
    "causal, own rows": (replace(TASKS["causal"], task=CausalWithOwnRows), TEXT),
    "masked, own rows": (replace(TASKS["masked"], task=MaskedWithOwnRows), TEXT),
    "own batch": (replace(TASKS["seq2seq"], batches=ReversedBatches), PAIRS),
}


def write_data():
    lines = sentences(300)
    others = sentences(90, seed=9)
    write_lines(Path("a.txt"), lines)
    write_lines(Path("b.txt"), others)
    write_lines(Path("short.txt"), [" ".join(line.split()[1 : 4 + n % 4]) for n, line in enumerate(lines)])
    write_pairs(Path(), "train", 300)
    write_lines(Path("a.csv"), reviews(200))
    write_lines(Path("b.csv"), reviews(70, seed=9))
    pairs = [f"{line[: 5 + n % 50]},{others[n % 90][: 5 + n % 37]},{n / 7}" for n, line in enumerate(lines)]
    write_lines(Path("pairs.csv"), ["sentence1,sentence2,label", *pairs])
    roles = ["user", "assistant"] * 2
    turns = [
        [{"role": role, "content": line[: 3 + n % 40]} for role in roles[n % 2 * 2 :]] for n, line in enumerate(lines)
    ]
    write_lines(Path("chats.jsonl"), [json.dumps({"messages": each}) for each in turns])
    np.array(list(" ".join(lines).encode()), "<u2").tofile("tokens.bin")

    letters = sorted(set("".join(lines)) - {" "})
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *("##" + each for each in letters)]
    bert = Tokenizer(models.WordPiece({piece: number for number, piece in enumerate(pieces)}, unk_token="[UNK]"))
    bert.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    bert.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    bert.add_special_tokens(pieces[:5])
    special = dict(zip(["pad_token", "unk_token", "cls_token", "sep_token", "mask_token"], pieces, strict=False))
    write_lines(Path("bert/tokenizer.json"), [bert.to_str()])
    write_lines(Path("bert/tokenizer_config.json"), [json.dumps(special)])


def opened(name):
    """Returns the task's batch source, with its data prepared from the files in the current folder."""
    task, given = CASES[name]
    if isinstance(task, str):
        spec = TASKS[task]
    else:
        spec = task
        task = "own"
    options = build(AllOptions, {"task": task, "tokenizer": "bytes", "seed": 5}, given)
    run = Path(tempfile.mkdtemp(dir=Path.cwd()))
    return PreparedTask(spec, Preparation(options, None, run, None, Reporter())).batches


def use_small_shards(patch, folder):
    patch.setenv("LMKILN_CACHE", str(folder / "cache"))
    patch.setattr(sharding, "SHARD_BYTES", 3000)
    patch.setattr(sharding, "_BATCH_BYTES", 500)
    patch.setattr(example_writer, "_SHARD_BYTES", 5000)
    patch.setattr(example_writer, "_ENCODED_AT_ONCE", 20)


def plan_for(task):
    """Only what batches depend on. Examples are said to be long, so that a shuffled epoch has several windows."""
    length = 96 if task.options.task == "chat" else 34
    stage = Stage(start=0, tokens=12 * length, length=length)
    tokens_per_block = stage.tokens if task.options.data.shuffle else length
    return Plan.model_construct(block_length=length, tokens_per_block=tokens_per_block, stages=[stage])


def steps_of(task):
    """Two epochs and more, with rows of three lengths, and then a step far on."""
    plan = plan_for(task)
    position = 0
    steps = []
    while position < 2.1 * task.blocks_per_epoch(plan):
        blocks = task.blocks_in_step(plan, position, plan.batch_tokens)
        steps.append((position, blocks, plan.block_length // (1, 2, 3)[len(steps) % 3]))
        position += blocks
    return [*steps, (2**32 - 2, task.blocks_in_step(plan, 2**32 - 2, plan.batch_tokens), plan.block_length)]


def arrays_of(batch):
    return {"input_ids": batch.input_ids, "labels": batch.labels, "starts": batch.starts, **batch.extra}


def digest(batches):
    found = hashlib.sha256()
    for batch in batches:
        found.update(repr((batch.targets, batch.tokens)).encode())
        for name, array in arrays_of(batch).items():
            found.update(repr((name, array.shape, array.dtype.name)).encode() + array.tobytes())
    return found.hexdigest()[:16]


def digest_of_steps(task):
    return digest(task.batch(plan_for(task), *step) for step in steps_of(task))


@pytest.fixture(scope="module")
def task_named(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batches")
    with pytest.MonkeyPatch.context() as patch, chdir(folder):
        use_small_shards(patch, folder)
        patch.setattr(factory, "TEMPLATE", FIRST_TEMPLATE)  # The digests are those of a model that has this one.
        write_data()
        yield cache(opened)


@pytest.mark.parametrize("name", CASES)
def test_batches_are_those_of_the_first_release(task_named, name):
    assert digest_of_steps(task_named(name)) == json.loads(DIGESTS.read_bytes())[name]


@pytest.mark.parametrize("name", ["masked, a record a row", "classify", "classify, pairs", "chat", "seq2seq"])
def test_examples_too_large_for_memory_give_the_same_batches(task_named, monkeypatch, name):
    monkeypatch.setattr(example_store, "_IN_MEMORY_BYTES", 0)
    assert digest_of_steps(opened(name)) == json.loads(DIGESTS.read_bytes())[name]


@pytest.mark.parametrize("name", CASES)
def test_the_ranks_shares_make_up_the_batch(task_named, name):
    task = task_named(name)
    plan = plan_for(task)
    steps = steps_of(task)
    for number, step in enumerate(steps[:40]):
        ranks = (2, 3, 8, 1, 50)[number % 5] if number < 5 else 2 + number % 2
        whole = task.batch(plan, *step)
        shares = [task.batch_for_rank(plan, *step, rank, ranks) for rank in range(ranks)]
        assert sum(share.targets for share in shares) == whole.targets
        assert sum(share.tokens for share in shares) == whole.tokens
        counts = [len(share.labels) for share in shares]
        assert sum(counts) == len(whole.labels) and max(counts) <= len(whole.labels) / ranks + 3
        for share, first, count in zip(shares, np.cumsum([0, *counts]), counts, strict=False):
            assert len(share.split(2**20)) == (count > 0)
            for key, wanted in arrays_of(whole.rows(slice(first, first + count))).items():
                found = arrays_of(share)[key]
                assert found.dtype == wanted.dtype
                assert np.array_equal(found, wanted[:, : found.shape[1]] if found.ndim == 2 else wanted)


@pytest.mark.parametrize("name", ["causal, mixed", "causal, streamed", "masked, BERT's", "seq2seq"])
def test_a_share_does_not_depend_on_what_was_asked_before(task_named, name):
    task = task_named(name)
    fresh = opened(name)
    plan = plan_for(task)
    wanted = [(step, digest([task.batch_for_rank(plan, *step, 1, 2)])) for step in steps_of(task)]
    for step, found in random.Random(0).sample(wanted, 20):
        assert digest([fresh.batch_for_rank(plan, *step, 1, 2)]) == found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch, chdir(folder):
        use_small_shards(patch, Path(folder))
        write_data()
        print(json.dumps({name: digest_of_steps(opened(name)) for name in CASES}, indent=2))
