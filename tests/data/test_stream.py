"""Training while reading."""

from collections import Counter

from support import TINY, assert_same_run, sentences, write_lines
from tokenizers import Tokenizer

import lmkiln

STREAM = [*TINY, "--data.stream", "--data.documents", "line", "--tokenizer", "bytes", "--device", "cpu"]
SMALL_SHARDS = """
    @around("lmkiln.data.sharding:Recipe.shards")
    def _(original, recipe, place):
        sys.modules["lmkiln.data.sharding"].SHARD_BYTES = 1000
        with open("starts", "a") as starts:
            print(place.ledger.read, file=starts)
        return original(recipe, place)
"""


def test_a_remote_stream_resumes_exactly_without_starting_over(kiln, server):
    cache = kiln.use_own_cache()
    url = server.serve("/lines.txt", "\n".join(sentences(3000)).encode())
    command = ["train", "causal", url, *STREAM, "--budget", "60steps", "--checkpoint-every", "10steps"]
    summary = kiln(*command, "--out", "plain", "--json", fault=SMALL_SHARDS).json
    assert summary["ledger"]["read"] < 500 and not list(cache.glob("data/tokens-*")) + list(cache.glob("downloads/*"))

    (kiln.folder / "starts").unlink()
    server.drops = [700, 300]
    kiln(*command, "--out", "run", fault=SMALL_SHARDS + "\n    at_step([45], lambda _: first_time() and kill())")
    assert_same_run(kiln.folder / "run", kiln.folder / "plain")
    first, resumed = map(int, (kiln.folder / "starts").read_text(encoding="ascii").split())
    assert first == 0 and resumed > 80


def test_an_epoch_of_a_stream_sees_each_token_once(kiln):
    lines = sentences(100)
    write_lines(kiln.folder / "a.txt", lines)
    write_lines(kiln.folder / "valid.txt", sentences(5, seed=99))
    kiln("train", "causal", "a.txt", *STREAM, "--valid", "valid.txt", "--budget", "1epochs", "--out", "run")
    labels = [label for row in lmkiln.batches(kiln.folder / "run") for label in row["labels"] if label >= 0]
    text = Tokenizer.from_file(str(kiln.folder / "run/model/tokenizer.json")).decode(labels)
    assert Counter(text) == Counter("".join(lines)) and text != "".join(lines)
