"""Runs, models and caches that lmkiln 0.1.0 wrote still work, and give what they gave then.

Each folder holds its data, a `run` that was killed after step 6 of 10, and the `cache` that the run filled. `model`
and expected.json come from the same run, undisturbed. The chat run has adapters, and its `base` is a finished run.
"""

import hashlib
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, metrics, read_json

import lmkiln
from lmkiln.data.tokenizers import factory
from lmkiln.data.tokenizers.chat_template import FIRST_TEMPLATE

TOLERANCE = 1e-3  # Other processors round differently.


@pytest.fixture(params=["masked", "classify", "chat", "seq2seq"])
def expected(request, kiln, monkeypatch):
    """Copy a task's stored folder, work inside it with an empty cache, and return its expected.json."""
    shutil.copytree(ROOT / "tests/stored/version-1" / request.param, kiln.folder, dirs_exist_ok=True)
    (kiln.folder / "cache").rename(kiln.folder / "released-cache")
    monkeypatch.chdir(kiln.folder)
    monkeypatch.setenv("LMKILN_CACHE", str(kiln.use_own_cache()))
    return read_json("expected.json")


def batch_digests(run):
    steps = {}
    for row in lmkiln.batches(run):
        steps.setdefault(row["step"], []).append(row)
    return [hashlib.sha256(json.dumps(rows, sort_keys=True).encode()).hexdigest()[:16] for rows in steps.values()]


def assert_holds(actual, wanted):
    """Check nested results, with numbers to rounding. A dict may have gained keys."""
    if isinstance(wanted, dict):
        for name, value in wanted.items():
            if not name.endswith("_signature"):  # It names sacrebleu's version.
                assert_holds(actual[name], value)
    elif isinstance(wanted, list):
        for pair in zip(actual, wanted, strict=True):
            assert_holds(*pair)
    elif isinstance(wanted, float):
        assert actual == pytest.approx(wanted, rel=TOLERANCE)
    else:
        assert actual == wanted


def test_a_stopped_run_ends_as_it_would_have(kiln, expected):
    assert "Resuming from step 6" in kiln.here("resume", "run").stderr
    assert batch_digests("run") == expected["batches"]
    assert_holds(metrics("run"), expected["metrics"])
    # Attention ignores a bias on its keys. So that bias's gradient is only rounding, which Adam scales up.
    weights, wanted = (
        {name: x for name, x in load_file(f"{model}/model.safetensors").items() if not name.endswith("k_proj.bias")}
        for model in ("run/model", "model")
    )
    torch.testing.assert_close(weights, wanted, atol=TOLERANCE, rtol=0)


def test_a_finished_model_gives_the_same_outputs_and_scores(kiln, expected):
    for use in expected["uses"]:
        command = getattr(lmkiln, use["command"])
        assert_holds(command(use["model"], use["inputs"], **use["options"]), use["outputs"])
        assert_holds(kiln.here("evaluate", use["model"], *use["evaluate"], "--json").json, use["scores"])


def test_a_cache_is_used_as_it_is_and_can_be_cleared(kiln, expected, monkeypatch):
    monkeypatch.setattr(factory, "TEMPLATE", FIRST_TEMPLATE)  # A new chat model gets another, and so other tokens.
    entries = (kiln.folder / "released-cache").rename(kiln.folder / "cache") / "data"
    names = sorted(entry.name for entry in entries.iterdir())
    contents = [path for path in entries.glob("*/[!.]*") if path.name not in ("manifest.json", "about.json")]
    written = [path.stat().st_mtime_ns for path in contents]

    kiln.here("prepare", "--config", "run/run.toml")
    assert sorted(entry["name"] for entry in lmkiln.cache()["entries"]) == names
    assert [path.stat().st_mtime_ns for path in contents] == written

    assert sorted(entry["name"] for entry in lmkiln.cache("clear")["cleared"]) == names
    assert not list(entries.glob("[!.]*"))
