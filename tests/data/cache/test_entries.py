"""Data is prepared once, whoever asks and whatever is killed."""

import os

from support import TINY, sentences, wait_until, write_lines

SMALL_SHARDS = """
    @around("lmkiln.data.preparing.shards:Sharder.shards")
    def _(original, *arguments):
        sys.modules["lmkiln.data.preparing.shards"].SHARD_BYTES = 2000
        for number, shard in enumerate(original(*arguments)):
            with open("made", "a") as made:
                made.write(".")
            {}
            yield shard
"""
LINES = ["--data.documents", "line", "--clean.duplicates", "exact", "--json"]


def shards(cache):
    return [path.read_bytes() for path in sorted(cache.glob("data/tokens-*/*.bin"))]


def test_after_prepare_train_tokenizes_nothing(kiln, text):
    kiln.use_own_cache()
    arguments = ["causal", text, *TINY, "--budget", "2steps"]
    assert "[tokenizing]" in kiln("prepare", *arguments).stderr
    fault = """
        before("lmkiln.data.tokenizers.tokenizer:TextTokenizer.encode", lambda: 1 / 0)
        before("lmkiln.data.tokenizers.factory:train_tokenizer", lambda: 1 / 0)
    """
    assert "Trained on" in kiln("train", *arguments, fault=fault).stdout


def test_an_edit_that_keeps_size_and_time_is_noticed(kiln):
    file = write_lines(kiln.folder / "a.txt", ["aaaa"] * 50)
    before = kiln("prepare", "causal", file, "--json").json
    times = file.stat()
    write_lines(file, ["a b."] * 50)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert kiln("prepare", "causal", file, "--json").json["tokens"] != before["tokens"]


def test_two_jobs_at_once_prepare_once(kiln, text):
    cache = kiln.use_own_cache()
    jobs = [kiln.start("prepare", "causal", text, *LINES, fault=SMALL_SHARDS.format("time.sleep(0.5)")) for _ in "ab"]
    first, second = (job.finish() for job in jobs)
    assert first.json == second.json and "waiting for another job" in first.stderr + second.stderr
    assert (kiln.folder / "made").stat().st_size == len(shards(cache)) > 3


def test_when_the_builder_is_killed_the_other_job_continues_from_its_last_shard(kiln):
    text = write_lines(kiln.folder / "twice.txt", sentences(300) * 2)
    expected = kiln("prepare", "causal", text, *LINES, fault=SMALL_SHARDS.format(""), LMKILN_CACHE="clean").json
    cache = kiln.use_own_cache()
    builder = kiln.start("prepare", "causal", text, *LINES, fault=SMALL_SHARDS.format("number == 3 and hang()"))
    wait_until(lambda: list(cache.glob("data/tokens-*/000002.json")))
    survivor = kiln.start("prepare", "causal", text, *LINES, fault=SMALL_SHARDS.format(""))
    builder.process.kill()
    ran = survivor.finish()
    assert "after shard 3" in ran.stderr and ran.json == expected
    assert shards(cache) == shards(kiln.folder / "clean")


def test_a_file_system_without_locks_works(kiln, text):
    fault = """
        def no_locks():
            raise OSError(__import__("errno").ENOLCK, "No locks available")

        before("filelock:FileLock._acquire", no_locks)
    """
    kiln.use_own_cache()
    ran = kiln("prepare", "causal", text, "--json", fault=fault)
    assert ran.json["tokens"] > 0 and "Notice" not in ran.stderr


def test_a_damaged_entry_is_made_again(kiln, text):
    cache = kiln.use_own_cache()
    kiln("prepare", "causal", text)
    whole = shards(cache)
    next(cache.glob("data/tokens-*/*.bin")).write_bytes(b"cut")
    assert "was damaged" in kiln("prepare", "causal", text).stderr and shards(cache) == whole


def test_cache_lists_and_clears_only_its_entries(kiln, text):
    mine = write_lines(kiln.use_own_cache() / "mine.txt", ["not lmkiln's"])
    kiln("prepare", "causal", text)
    entries = kiln("cache", "--json").json["entries"]
    assert all("text.txt" in entry["about"] and entry["bytes"] for entry in entries)
    assert "has no entry ../mine.txt" in kiln.refusal("cache", "clear", "../mine.txt")
    kiln("cache", "clear", entries[0]["name"])
    assert kiln("cache", "--json").json["entries"] == entries[1:]
    kiln("cache", "clear")
    assert "0 entries" in kiln("cache").stdout and mine.exists()
