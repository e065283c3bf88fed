"""Training while reading."""

import math
import threading
from collections import Counter

import pytest
from support import TINY, assert_same_run, metrics, posix_only, sentences, wait_until, write_lines
from tokenizers import Tokenizer

import lmkiln
from lmkiln.config.options import CleanOptions, ReadOptions
from lmkiln.data.batching.stream import TokenStream
from lmkiln.data.preparing import shards
from lmkiln.data.preparing.hold_out import HoldOut
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.tokenizers.factory import named_tokenizer
from lmkiln.util.errors import Unreachable

STREAM = [*TINY, "--data.stream", "--data.documents", "line", "--tokenizer", "bytes", "--device", "cpu"]
SMALL_SHARDS = """
    @around("lmkiln.data.preparing.shards:Sharder.shards")
    def _(original, recipe, place):
        sys.modules["lmkiln.data.preparing.shards"].SHARD_BYTES = 1000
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


# Each file is a shard, and is opened when the stream comes to it.
OUTAGE = """
    @around("lmkiln.data.reading.outages:Outage.pause")
    def _(original, *arguments):
        sys.modules["lmkiln.data.reading.outages"].PATIENCE_SECONDS = float(os.environ["PATIENCE"])
        return original(*arguments)

    @around("lmkiln.data.batching.stream:_ReadAhead.take")
    def _(original, ahead):
        if ahead.number == 1:
            Path("training").touch()
            while not Path("down").exists():
                time.sleep(0.01)
        return original(ahead)
"""


@pytest.mark.parametrize("is_stopped", [False, pytest.param(True, marks=posix_only)])
def test_a_run_saves_before_it_ends_in_an_outage(kiln, server, is_stopped):
    urls = [server.serve(f"/{seed}.txt", "\n".join(sentences(20, seed)).encode()) for seed in range(4)]
    command = ["train", "causal", *urls, *STREAM, "--budget", "25steps", "--checkpoint-every", "100steps"]
    run = kiln.folder / "run"
    running = kiln.start(
        *command, "--stall-timeout", "4", "--out", run, fault=OUTAGE, PATIENCE=3600 if is_stopped else 6
    )
    wait_until(lambda: (kiln.folder / "training").exists() or running.process.poll() is not None)
    server.busy_until = math.inf
    (run / "slurm").mkdir()  # As if it had been submitted.
    (kiln.folder / "down").touch()
    if is_stopped:
        wait_until(lambda: (run / "notices.jsonl").exists() and b"Trying again" in (run / "notices.jsonl").read_bytes())
        running.process.terminate()
    told = running.finish(status=143 if is_stopped else 1).stderr
    assert "Trying again for up to" in told and "lmkiln resume" in told
    assert "stalled" not in told and "Traceback" not in told
    assert ("Gave up after 6 s" in told) == (run / "slurm/try-again").exists() == (not is_stopped)
    reached = metrics(run)[-1]["step"]
    assert 1 < reached < 25 and (run / f"checkpoints/step-{reached:08}").is_dir()

    if not is_stopped:
        server.busy_until = 0
        assert f"Resuming from step {reached}." in kiln.here("resume", run).stderr
        kiln.here(*command, "--out", "undisturbed")
        assert_same_run(run, kiln.folder / "undisturbed")


def test_a_stream_goes_on_once_its_server_is_back(reader, server, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1000)
    urls = [server.serve(f"/{seed}.txt", "\n".join(sentences(30, seed)).encode()) for seed in range(4)]
    corpus = Corpus.find(urls, ReadOptions(), reader.reporter, download=False)
    recipe = shards.Sharder(corpus, named_tokenizer("bytes", reader.reporter), CleanOptions(), HoldOut())
    stream = TokenStream(recipe, reader.folder / "index")
    earlier = set(threading.enumerate())  # A count would also fall when one of these ends.

    def let_reading_ahead_end():
        wait_until(lambda: set(threading.enumerate()) <= earlier)

    stream.shard(0)
    let_reading_ahead_end()
    server.busy_until = math.inf
    stream.shard(1)
    for _ in range(2):
        with pytest.raises(Unreachable):
            stream.shard(2)
    server.busy_until = 0
    stream.shard(2)
    # An outage that only the reading ahead has met is forgotten.
    stream = TokenStream(recipe, reader.folder / "index")
    stream.shard(0)
    let_reading_ahead_end()
    server.busy_until = math.inf
    stream.shard(1)
    let_reading_ahead_end()
    server.busy_until = 0
    assert recipe.tokenizer.decode(stream.shard(2).tokens.tolist()).splitlines() == sentences(30, 2)


def test_an_epoch_of_a_stream_sees_each_token_once(kiln):
    lines = sentences(100)
    write_lines(kiln.folder / "a.txt", lines)
    write_lines(kiln.folder / "valid.txt", sentences(5, seed=99))
    kiln("train", "causal", "a.txt", *STREAM, "--valid", "valid.txt", "--budget", "1epochs", "--out", "run")
    labels = [label for row in lmkiln.batches(kiln.folder / "run") for label in row["labels"] if label >= 0]
    text = Tokenizer.from_file(str(kiln.folder / "run/model/tokenizer.json")).decode(labels)
    assert Counter(text) == Counter("".join(lines)) and text != "".join(lines)
