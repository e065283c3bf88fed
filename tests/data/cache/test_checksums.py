"""Damage to any kind of cache entry is found, and the entry is made again."""

import json
import os
import shutil

import numpy as np
import pytest
from support import TINY, needs_compiler, read_json, reviews, sentences, write_lines

from lmkiln.data.cache import checksums
from lmkiln.data.cache.entries import cached
from lmkiln.models.kernels import build
from lmkiln.util.events import Reporter

COMMANDS = {
    "text": ["causal", "a.txt"],
    "table": ["classify", "a.csv"],
    "pairs": ["seq2seq", "--source", "a.txt", "--target", "b.txt"],
}


def zero(file):
    file.write_bytes(bytes(file.stat().st_size))


def cut(file):
    os.truncate(file, file.stat().st_size // 2)


def change_a_byte(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def edit_manifest(folder, change):
    manifest = read_json(folder / "manifest.json")
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest), encoding="utf-8")


def as_first_released(cache):
    for folder in cache.glob("data/*"):
        edit_manifest(folder, lambda manifest: manifest.pop("checksums", None))


def contents(cache):
    return {path: path.read_bytes() for path in cache.glob("data/*/[!.]*") if path.name != "manifest.json"}


@pytest.fixture
def cache(kiln):
    write_lines(kiln.folder / "a.txt", sentences(60))
    write_lines(kiln.folder / "b.txt", sentences(60, seed=1))
    write_lines(kiln.folder / "a.csv", reviews(60))
    return kiln.use_own_cache()


@pytest.mark.parametrize("data", COMMANDS)
@pytest.mark.parametrize(("damage", "is_old"), [(zero, True), (cut, True), (zero, False), (change_a_byte, False)])
def test_damage_to_any_file_is_found_and_mended(kiln, cache, data, damage, is_old):
    command = ["prepare", *COMMANDS[data], "--json"]
    expected = kiln.here(*command).json
    whole = contents(cache)
    files = [file for file in whole if file.name != "about.json"]
    assert len(files) >= 5
    for file in files:
        if is_old:
            as_first_released(cache)
        damage(file)
        ran = kiln.here(*command)
        assert "was damaged" in ran.stderr, file
        assert ran.json == expected and contents(cache) == whole
    as_first_released(cache)
    assert "damaged" not in kiln.here(*command).stderr


@pytest.mark.parametrize("data", ["text", "table"])
@pytest.mark.parametrize("is_old", [False, True])
def test_a_manifest_that_has_lost_its_shards_is_damaged(kiln, cache, data, is_old):
    command = ["prepare", *COMMANDS[data], "--json"]
    expected = kiln.here(*command).json
    if is_old:
        as_first_released(cache)
    edit_manifest(next(cache.glob("data/*/000000.bin")).parent, lambda manifest: manifest.update(shards=[]))
    ran = kiln.here(*command)
    assert "was damaged" in ran.stderr and ran.json == expected


@pytest.mark.parametrize("data", ["text", "table"])
def test_an_unfinished_entry_is_not_continued_from_a_damaged_shard(kiln, cache, data):
    kiln.here("prepare", *COMMANDS[data])
    whole = contents(cache)
    shard = next(cache.glob("data/*/000000.bin"))
    zero(shard)
    (shard.parent / "manifest.json").unlink()
    kiln.here("prepare", *COMMANDS[data])
    assert contents(cache) == whole


@pytest.mark.parametrize("name", ["part.npy", "part.npz", "model.safetensors"])
def test_a_zeroed_array_with_no_checksum_is_found(cache, monkeypatch, name):
    def make(folder):
        with (folder / name).open("wb") as file:
            (np.savez if name.endswith("npz") else np.save)(file, np.arange(1, 9000))
        return {}

    monkeypatch.setenv("LMKILN_CACHE", str(cache))
    folder, _ = cached("arrays", [], "", make, Reporter())
    whole = (folder / name).read_bytes()
    as_first_released(cache)
    assert checksums.looks_whole(folder / name)
    zero(folder / name)
    cached("arrays", [], "", make, Reporter())
    assert (folder / name).read_bytes() == whole


def test_a_large_entry_is_sampled_but_a_changed_file_is_always_checked(cache, monkeypatch):
    def make(folder):
        for number in range(50):
            (folder / f"{number}.part").write_bytes(b"x" * 100)
        return {}

    monkeypatch.setenv("LMKILN_CACHE", str(cache))
    monkeypatch.setattr(checksums, "_SAMPLED_BYTES", 200)
    folder, _ = cached("large", [], "", make, Reporter())
    events = []
    cached("large", [], "", make, Reporter(events.append))
    assert len(events) == 2  # One for each file that was read.
    zero(folder / "7.part")
    os.utime(folder / "7.part", ns=(0, (folder / "manifest.json").stat().st_mtime_ns + 10**9))
    cached("large", [], "", make, Reporter())
    assert (folder / "7.part").read_bytes() == b"x" * 100


@pytest.mark.parametrize("damage", [zero, cut])
def test_a_streams_held_out_text_is_made_again(kiln, text, damage):
    kiln.here("train", "causal", text, *TINY, "--data.stream", "--budget", "1step", "--out", "run")
    held_out = kiln.folder / "run/held-out.bin"
    whole = held_out.read_bytes()
    assert "damaged" not in kiln.here("resume", "run", "--budget", "2steps").stderr
    damage(held_out)
    assert "held-out.bin was damaged" in kiln.here("resume", "run", "--budget", "3steps").stderr
    assert held_out.read_bytes() == whole


@needs_compiler
def test_damaged_kernels_are_built_again(cache, monkeypatch):
    library = build._built("matmuls", bf16=False)
    (cache / "kernels").mkdir(parents=True)
    zero(shutil.copyfile(library, cache / "kernels" / library.name))
    monkeypatch.setenv("LMKILN_CACHE", str(cache))
    assert build.load_library("matmuls").scratch_bytes
