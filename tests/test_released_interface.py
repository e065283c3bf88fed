"""Commands, config files and programs that were written for lmkiln 0.1.0 are still accepted.

stored/interface.json was listed from that release, and is never rewritten. For each command and task it has sets of
options that go together, and between them they hold every option and choice that was accepted there. Each names a
path that is missing, so a call whose options are all accepted ends at once with the error about that path.
"""

import importlib
import inspect
import json
import re
from pathlib import Path

import pytest
from support import ROOT, read_json

import lmkiln
from lmkiln.cli import main

RELEASED = read_json(ROOT / "tests/stored/interface.json")


def as_flags(options):
    words = []
    for key, value in options.items():
        group, dot, name = key.replace("_", "-").rpartition(".")
        words.append(f"--{group}{dot}{'no-' if value is False else ''}{name}")
        if not isinstance(value, bool):
            words += map(str, value if isinstance(value, list) else [value])
    return words


def as_config(options):
    lines = [f"{key} = {json.dumps(value)}\n" for key, value in options.items()]
    Path("config.toml").write_text("".join(lines), encoding="utf-8")
    return ["--config", "config.toml"]


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    """`refusal(*words)` runs the command, and returns its error."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_bytes(b"{}")

    def run(*words):
        assert main(words) == 2
        error = capsys.readouterr().err.partition("Error: ")[2]
        return re.sub(r"\S*missing\S*", "missing", error)  # Some errors give the whole path.

    return run


@pytest.mark.parametrize("call", RELEASED["calls"], ids=lambda call: call["name"])
def test_every_flag_and_config_key_is_accepted(refusal, call):
    words = call["words"]
    wanted = refusal(*words, *as_flags(call["always"]))
    assert "missing" in wanted
    for options in call["options"]:
        assert refusal(*words, *as_flags(call["always"] | options), "--json") == wanted
        if words[0] in ("train", "prepare"):
            whole = {"task": words[1], "data.sources": words[2:]} | call["always"] | options
            assert refusal(words[0], *as_config(whole)) == wanted


@pytest.mark.parametrize("command", RELEASED["help"])
def test_commands_that_take_no_path_keep_their_flags(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert set(RELEASED["help"][command]) <= set(capsys.readouterr().out.split())


def assert_takes(function, released):
    """Check that the released parameters keep their names, places and defaults, and that new ones are optional."""
    parameters = inspect.signature(function).parameters.values()
    found = [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in parameters
    ]
    assert [each for each in found if each in released] == released
    placed = [each for each in released if each[1] not in ("KEYWORD_ONLY", "VAR_KEYWORD")]
    assert found[: len(placed)] == placed
    assert all(
        default or kind.startswith("VAR_") for name, kind, default in found if [name, kind, default] not in released
    )


def test_the_public_names_remain():
    assert set(RELEASED["names"]) <= {name for name in lmkiln.__all__ if hasattr(lmkiln, name)}
    assert lmkiln.NO_TARGET == -100
    assert issubclass(lmkiln.InputError, lmkiln.LmkilnError)
    assert issubclass(lmkiln.Stopped, lmkiln.LmkilnError)


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_function_keeps_its_signature(name):
    """`resume_in_job` is among them because a queued Slurm job holds its module and name."""
    module, _, path = name.partition(":")
    function = importlib.import_module(module)
    for part in path.split("."):
        function = getattr(function, part)
    assert_takes(function, RELEASED["signatures"][name])


def test_a_task_keeps_its_attributes():
    assert lmkiln.Task.role == "decoder"
    assert not lmkiln.Task.special_tokens
    assert lmkiln.Task.added_tokens == 0
    assert isinstance(lmkiln.Task.end_id, property)


def test_a_batch_keeps_its_arrays():
    batch = lmkiln.Batch.of([[5, 6, 7], [8]], [[6, lmkiln.NO_TARGET, 9], [4]])
    assert batch.input_ids.tolist() == [[5, 6, 7], [8, 0, 0]]
    assert batch.labels.tolist() == [[6, -100, 9], [4, -100, -100]]
    assert batch.extra["attention_mask"].tolist() == [[1, 1, 1], [1, 0, 0]]
