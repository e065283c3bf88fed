"""A run can always go on: inside its data, after a move, after a refusal, and once its files can be read again."""

import errno
import json
import shutil
from pathlib import Path

import pytest
from support import TINY, metrics, read_json, sentences, weights, write_lines

from lmkiln.runs.claims import claim


def test_runs_and_the_cache_inside_the_data_are_not_read_as_data(kiln):
    write_lines(kiln.folder / "text.txt", sentences(300))
    kiln.use_own_cache()
    runs = [kiln.here("train", "causal", ".", *TINY, "--budget", "2steps", "--json").json for _ in range(2)]
    runs.append(kiln.here("resume", runs[0]["run"], "--budget", "3steps", "--json").json)
    assert [run["ledger"]["files"]["read"] for run in runs] == [1, 1, 1]
    assert len(kiln.here("records", "**/*", "--data.documents", "file").rows) == 1


def test_a_run_that_did_read_another_runs_files_goes_on_with_them(kiln, reference, monkeypatch):
    write_lines(kiln.folder / "data/text.txt", sentences(300))
    (kiln.folder / "data/old").mkdir()
    for name in ("run.toml", ".lmkiln-run.json"):
        shutil.copy(reference / name, kiln.folder / "data/old")
    with monkeypatch.context() as patch:  # As format version 1 did.
        patch.setattr("lmkiln.data.reading.sources.without_our_files", lambda found, known: (found, 0))
        kiln.here("train", "causal", "data", *TINY, "--budget", "2steps", "--out", "run")
    assert kiln.here("resume", "run", "--budget", "3steps", "--json").json["ledger"]["files"]["read"] == 2


def test_a_moved_project_goes_on_by_either_command(kiln, reference):
    home = kiln.folder
    kiln.folder = home / "first"
    write_lines(kiln.folder / "data/text.txt", sentences(300))
    write_lines(kiln.folder / "valid.txt", sentences(50, seed=99))
    shutil.copytree(reference / "model", kiln.folder / "base")
    command = ["train", "causal", "data/*.txt", "--valid", "valid.txt", "--base", "base", "--out", "runs/tuned"]
    kiln.here(*command, "--budget", "2steps")
    kiln.folder = kiln.folder.rename(home / "second")
    assert kiln.here("resume", "runs/tuned", "--budget", "3steps", "--json").json["steps"] == 3
    kiln.folder = kiln.folder.rename(home / "third")
    assert len(kiln.here("batches", "runs/tuned", "--steps", "0:1").rows) > 0
    for name in ("summary.json", ".lmkiln-run.json"):  # Format version 1 doesn't note where a run was.
        (kiln.folder / "runs/tuned" / name).unlink()
    assert "Resuming from step 3" in kiln.here(*command, "--budget", "3steps").stderr


def test_a_refused_extension_changes_nothing(kiln, copied_run, text):
    config = copied_run / "run.toml"
    config.write_text(config.read_text(encoding="utf-8").replace(text.name, "gone.txt"), encoding="utf-8")
    before = config.read_bytes()
    kiln.here("resume", "run", "--budget", "1000steps", "--parallel", "ddp", status=2)
    assert config.read_bytes() == before and kiln.here("status", "run", "--json").json["state"] == "finished"
    assert "not finished" not in (copied_run / "report.html").read_text(encoding="utf-8")


def test_an_extension_that_was_killed_before_it_saved_can_be_taken_back(kiln, copied_run):
    config = copied_run / "run.toml"
    config.write_bytes(config.read_bytes().replace(b"40steps", b"1000steps"))
    assert "already finished" in kiln.here("resume", "run", "--budget", "40steps").stderr


@pytest.mark.parametrize("number", [errno.EACCES, errno.EIO, errno.ESTALE])
def test_checkpoints_that_cannot_be_read_for_now_are_not_damaged(kiln, copied_run, reference, monkeypatch, number):
    (copied_run / "summary.json").unlink()
    real = Path.open

    def failing(path, *arguments, **named):
        if path.suffix == ".safetensors":
            raise OSError(number, "Not now", str(path))
        return real(path, *arguments, **named)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", failing)
        assert "model.safetensors: Not now" in kiln.here("resume", "run", status=2).stderr.replace("optimizer", "model")
    assert metrics(copied_run) == metrics(reference)
    assert "Resuming from step 40" in kiln.here("resume", "run").stderr


def test_checkpoints_on_a_disk_that_is_not_mounted_are_waited_for(kiln, copied_run, reference):
    (copied_run / "summary.json").unlink()
    shutil.rmtree(copied_run / "checkpoints")
    (copied_run / "checkpoints").symlink_to(kiln.folder / "scratch")
    assert "once its checkpoints can be read" in kiln.here("resume", "run", status=2).stderr
    assert metrics(copied_run) == metrics(reference)


def test_a_run_with_no_whole_checkpoint_keeps_the_model_that_it_had(kiln, copied_run, reference):
    (copied_run / "summary.json").unlink()
    for file in copied_run.glob("checkpoints/*/model.safetensors"):
        file.write_bytes(b"")
    assert "The old model is kept" in kiln.here("resume", "run").stderr
    assert (copied_run / "model.saved/model.safetensors").read_bytes() == weights(reference)


@pytest.mark.parametrize("content", [b"", b"[]", b"\xff{"])
def test_a_damaged_file_of_a_run_is_named(kiln, copied_run, content):
    for name in ("summary.json", "plan.json", "data.json", "tokenizer/tokenizer.json"):
        whole = (copied_run / name).read_bytes()
        (copied_run / name).write_bytes(content)
        budget = [] if name == "summary.json" else ["--budget", "50steps"]
        assert f"{Path(name)} is damaged" in kiln.here("resume", "run", *budget, status=2).stderr
        (copied_run / name).write_bytes(whole)


def test_a_copy_of_a_live_run_is_not_running(kiln, copied_run):
    with claim(copied_run):
        copy = shutil.copytree(copied_run, kiln.folder / "copy")
        assert kiln.here("status", "run", "--json").json["state"] == "running"
        assert kiln.here("status", "copy", "--json").json["state"] == "finished"
        owner = read_json(copy / ".owner") | {"host": "another-node"}
        write_lines(copy / ".owner", [json.dumps(owner)])
        assert "already finished" in kiln.here("resume", "copy").stderr
