"""The vocabulary follows from the kind of device. A script stands in for nvidia-smi."""

import os
import platform
import random
import sys

import pytest
from support import ROOT, TINY, posix_only, read_json, write_lines

from lmkiln.config.loader import build
from lmkiln.planning.vocabulary import vocabulary_size
from lmkiln.tasks import AllOptions
from lmkiln.util.errors import InputError

pytestmark = posix_only
H100 = "NVIDIA H100 80GB HBM3"
T4 = "Tesla T4"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """`install(*cards)` makes this a Linux machine with those cards, and torch a CUDA build unless told otherwise."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")

    def install(*cards, cuda="13.0"):
        lines = [f"echo '{name}, GPU-{number}abc'" for number, name in enumerate(cards)] or ["exit 9"]
        write_lines(tmp_path / "bin/nvidia-smi", ["#!/bin/sh", *lines]).chmod(0o755)
        write_lines(tmp_path / "site/torch/__init__.py", ["raise SystemExit('torch was imported')"])
        write_lines(tmp_path / "site/torch/version.py", [f"cuda = {cuda!r}"])
        monkeypatch.delitem(sys.modules, "torch", raising=False)
        monkeypatch.syspath_prepend(tmp_path / "site")

    return install


def size(characters=10**10, **given):
    return vocabulary_size(build(AllOptions, {"task": "causal", **given}), characters)[0]


@pytest.mark.parametrize(
    ("cards", "given", "expected"),
    [
        ([], {}, 4096),
        ([T4], {}, 8192),
        (["NVIDIA RTX A1000 Laptop GPU"], {}, 8192),
        (["An unknown card"], {}, 8192),
        (["NVIDIA A100-SXM4-40GB"], {}, 16384),
        ([H100], {}, 16384),
        ([H100], {"budget": "1min"}, 8192),
        ([H100] * 8, {}, 32768),
        ([H100] * 8, {"processes": 1}, 16384),
        ([H100] * 8, {"launcher": "inline"}, 16384),
        ([H100] * 8, {"device": "cpu"}, 4096),
        ([H100, T4], {"device": "cuda:1"}, 8192),
        ([H100], {"characters": 20 * 10**6}, 4096),
        ([H100], {"budget": "5000steps"}, 16384),
        ([H100], {"budget": "5000steps", "batch_tokens": 2048}, 4096),
        ([H100], {"budget": "10M-tokens"}, 4096),
        ([H100], {"vocab_for": "cpu"}, 4096),
        ([], {"vocab_for": "t4"}, 8192),
        ([], {"vocab_for": "8xH100"}, 32768),
        ([], {"vocab_for": "RTX 4090"}, 8192),
        ([], {"device": "cuda"}, 16384),
        ([], {"device": "cuda", "processes": 8}, 32768),
        ([], {"device": "xla"}, 16384),
        ([], {"device": "mps", "budget": "15min"}, 8192),
    ],
)
def test_the_vocabulary_follows_the_device(install, cards, given, expected):
    install(*cards)
    assert size(**given) == expected


def test_only_the_cards_that_the_run_can_use_count(install, monkeypatch):
    install(*[H100] * 7, T4)
    for visible, expected in {
        "": 4096,
        "-1": 4096,
        "7": 8192,
        "GPU-7a": 8192,
        "2": 16384,
        "0,1,2,3,4,5": 32768,
    }.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert size() == expected, visible
    for name, value in {"CUDA_VISIBLE_DEVICES": "0", "RANK": "0", "WORLD_SIZE": "16"}.items():
        monkeypatch.setenv(name, value)
    assert size() == 32768


def test_a_cpu_build_of_torch_gets_the_cpus_vocabulary(install):
    install(H100, cuda=None)
    assert size() == 4096


@pytest.mark.parametrize("cards", [[], [T4]])
@pytest.mark.parametrize(
    ("slurm", "expected"),
    [
        ({}, 4096),
        ({"gpus": 1}, 16384),
        ({"gpus": 4, "nodes": 2}, 32768),
        ({"gpus": 1, "constraint": "v100-32g"}, 8192),
        ({"gpus": 1, "partition": "gpu_t4"}, 8192),
        ({"gpus": 1, "partition": "gpu_p2", "constraint": "a100"}, 16384),
        ({"gpus": 1, "partition": "a2-long"}, 16384),
    ],
)
def test_a_slurm_run_gets_the_vocabulary_of_the_gpus_it_asks_for_wherever_it_is_prepared(
    install, cards, slurm, expected
):
    install(*cards)
    assert size(launcher="slurm", slurm=slurm) == expected


@pytest.mark.parametrize("name", ["H10O", "0", "gpu", "0xT4", ""])
def test_unknown_hardware_is_refused(name):
    with pytest.raises(InputError, match=r"--vocab-for: .* such as T4 or 8xH100"):
        size(vocab_for=name)


def write_words(path):
    choose = random.Random(0).choices
    words = ["".join(choose("abcdefghij", k=6)) for _ in range(2000)]
    return write_lines(path, [" ".join(choose(words, k=20)) for _ in range(15_000)])


def test_data_prepared_on_a_login_node_is_found_on_the_gpu_node(kiln, install):
    command = ["prepare", "causal", write_words(kiln.folder / "words.txt"), "--budget", "10s", "--json"]
    modules = os.pathsep.join(map(str, [kiln.folder / "site", ROOT / "src"]))
    machine = {"PATH": os.environ["PATH"], "PYTHONPATH": modules}
    kiln.environment.pop("CUDA_VISIBLE_DEVICES", None)
    kiln.use_own_cache()
    install()
    told = kiln(*command, "--vocab-for", "H100", **machine)
    install(H100)
    found = kiln(*command, **machine)
    assert "[tokenizing]" in told.stderr and "[tokenizing]" not in found.stderr
    assert told.json["vocab_size"] == found.json["vocab_size"] == 2048 > size(budget="10s", device="cpu")


def test_a_started_run_keeps_its_vocabulary(kiln, text, monkeypatch):
    kiln.here("train", "causal", text, *TINY, "--budget", "2steps", "--out", "run")
    before = read_json(kiln.folder / "run/model/config.json")["vocab_size"]
    monkeypatch.setattr("lmkiln.training.jobs.vocabulary_size", lambda *_: (300, "another device's"))
    kiln.here("resume", "run", "--budget", "4steps")
    assert read_json(kiln.folder / "run/model/config.json")["vocab_size"] == before > 300
