"""What the ranks divide among them: a stream's reading and tokenizing, and validation's decoding."""

import json
import socket
from collections import Counter

import pytest
from support import TINY, assert_close_runs, metrics, posix_only, sentences, write_lines, write_pairs

pytestmark = posix_only
# Shards are made small, so that a few steps cross several. Each rank logs what it reads and tokenizes.
COUNTING = """
import json
import os

@around("lmkiln.data.preparing.shards:Sharder.shards")
def small(original, *given):
    import lmkiln.data.preparing.shards as shards
    shards.SHARD_BYTES = 2000
    return original(*given)

def log(kind, amount):
    with open("work.jsonl", "a") as file:
        print(json.dumps([kind, os.getpid(), amount]), file=file)

def counted(target, kind, amount):
    around(target)(lambda original, *given: log(kind, amount(*given)) or original(*given))

counted("lmkiln.data.preparing.shards:_ShardBuilder._finish", "read", lambda builder: builder.size)
counted("lmkiln.data.tokenizers.tokenizer:TextTokenizer.encode", "tokenized", lambda _, x, *__: sum(map(len, x)))
"""
STREAM = ["train", "causal", "text.txt", *TINY, "--tokenizer", "bytes", "--data.documents", "line", "--data.stream"]
STREAM += ["--batch-tokens", "512", "--model.dropout", "0", "--budget", "60steps", "--checkpoint-every", "20steps"]


def work_done(kiln):
    log = kiln.folder / "work.jsonl"
    totals = {"read": Counter(), "tokenized": Counter(), "decoded": Counter()}
    for kind, process, amount in map(json.loads, log.read_bytes().splitlines()):
        totals[kind][process] += amount
    log.unlink()
    return totals


def test_three_ranks_read_a_stream_once_and_share_its_tokenizing(kiln):
    write_lines(kiln.folder / "text.txt", sentences(1000))
    kiln(*STREAM, "--out", "alone", fault=COUNTING)
    alone = work_done(kiln)
    kiln(*STREAM, "--out", "ranks", "--processes", "3", fault=COUNTING)
    together = work_done(kiln)
    assert_close_runs(kiln.folder / "ranks", kiln.folder / "alone")
    assert len(together["read"]) == 1
    for kind in ("read", "tokenized"):
        assert 25_000 < together[kind].total() < 1.2 * alone[kind].total()
    assert sorted(together["tokenized"].values())[-3] > alone["tokenized"].total() / 5


def test_a_damaged_record_in_a_stream_stops_every_rank_with_its_cause(kiln):
    write_lines(kiln.folder / "text.txt", sentences(1000))
    fault = f"""{COUNTING}
from lmkiln.util.errors import InputError

@around("lmkiln.data.preparing.shards:_ShardBuilder._finish")
def damaged(original, builder):
    if builder.ledger.read > 300:
        raise InputError("line 301 is damaged")
    return original(builder)
"""
    assert "line 301 is damaged" in kiln.refusal(*STREAM, "--out", "run", "--processes", "2", fault=fault)
    assert len(list((kiln.folder / "run/checkpoints").glob("step-*"))) == 2


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.skipif(not has_ipv6(), reason="needs IPv6 on loopback")
def test_nodes_meet_over_ipv6_and_each_decodes_its_share(kiln):
    write_pairs(kiln.folder, "train", 200)
    command = ["train", "seq2seq", "--source", "train.en", "--target", "train.de", "--budget", "30steps"]
    command += ["--model.layers", "1", "--model.width", "32", "--model.dropout", "0", "--evaluate-every", "30steps"]
    fault = f"""{COUNTING}
counted("lmkiln.tasks.seq2seq.translation:Translation.outputs", "decoded", lambda _, texts: len(texts))
"""
    kiln.here(*command, "--out", "alone")
    nodes = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "LOCAL_RANK": 0, "MASTER_ADDR": "::1"}
    for node in [kiln.start(*command, "--out", "nodes", RANK=rank, fault=fault, **nodes) for rank in range(2)]:
        node.finish()
    fewer, more = sorted(work_done(kiln)["decoded"].values())
    assert 8 <= fewer <= more <= fewer + 1 <= 15
    found, wanted = (metrics(kiln.folder / name)[-1]["valid_chrf"] for name in ("nodes", "alone"))
    assert found == pytest.approx(wanted, abs=1)
