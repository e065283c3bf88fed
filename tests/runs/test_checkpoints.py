"""Saving never loses the run, and a resumed run is the same run."""

import json
import shutil

from support import (
    ROOT,
    TINY,
    assert_same_run,
    metrics,
    posix_only,
    read_json,
    sentences,
    weights,
    write_lines,
)


def test_kills_in_a_save_and_in_the_final_evaluation_lose_nothing(kiln, reference_command, reference):
    fault = """
        @around("lmkiln.runs.checkpoints:_write_state")
        def _(original, folder, state, checksums):
            if state.step == 20 and first_time("saving"):
                kill()
            original(folder, state, checksums)

        @around("lmkiln.util.events:Reporter.phase")
        def _(original, reporter, name, **named):
            if name == "final validation" and first_time("evaluating"):
                Path("saved-before").write_bytes(Path("run/model/model.safetensors").read_bytes())
                kill()
            original(reporter, name, **named)
    """
    stderr = kiln(*reference_command, fault=fault).stderr
    assert "Resuming from step 15" in stderr and "Resuming from step 40" in stderr
    assert (kiln.folder / "saved-before").read_bytes() == weights(reference)
    assert_same_run(kiln.folder / "run", reference)
    assert sorted(path.name for path in (kiln.folder / "run/checkpoints").iterdir()) == [
        "step-00000035",
        "step-00000040",
    ]


def test_a_damaged_checkpoint_falls_back_to_the_one_before(kiln, copied_run, reference):
    (copied_run / "summary.json").unlink()
    file = copied_run / "checkpoints/step-00000040/optimizer.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    shutil.rmtree(kiln.use_own_cache(), ignore_errors=True)
    stderr = kiln("resume", "run").stderr
    assert "step-00000040 is damaged (optimizer.safetensors" in stderr and "Resuming from step 35" in stderr
    assert_same_run(copied_run, reference)


@posix_only
def test_a_full_disk_leaves_the_last_checkpoint_whole(kiln, reference_command, reference):
    fault = """
        import resource, shutil

        shutil.disk_usage = lambda path, real=shutil.disk_usage: real(path)._replace(free=1000)
        at_step([12], lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)))
    """
    stderr = kiln(*reference_command, status=1, fault=fault).stderr
    assert "has 1 kB free" in stderr and "The disk may be full" in stderr and "Traceback" not in stderr
    assert "Resuming from step 10" in kiln("resume", "run").stderr
    assert_same_run(kiln.folder / "run", reference)


def test_repeating_a_finished_run_changes_nothing(kiln, copied_run, reference_command, reference):
    ran = kiln(*reference_command, "--json")
    assert "already finished" in ran.stderr and ran.json["steps"] == 40
    assert metrics(copied_run) == metrics(reference)


def test_a_finished_run_is_extended_with_a_fresh_decay(kiln, copied_run, reference):
    assert "already used 40 steps" in kiln.refusal("resume", "run", "--budget", "30steps")
    summary = kiln("resume", "run", "--budget", "100steps", "--json").json
    rows = metrics(copied_run)
    assert [row["step"] for row in rows] == list(range(1, 101)) and rows[:40] == metrics(reference)
    rates = [row["lr"] for row in rows]
    assert max(rates[40:]) == max(rates[:40]) > 10 * max(rates[39], rates[-1])
    assert summary["valid_loss"] < read_json(reference / "summary.json")["valid_loss"]


def test_time_already_used_counts(kiln, text):
    fault = """
        @around("lmkiln.training.loop:Trainer._checkpoint")
        def _(original, trainer):
            original(trainer)
            if trainer.state.seconds > 4 and first_time():
                kill()
    """
    text = write_lines(kiln.folder / "text.txt", sentences(5000))  # Enough for the time to end the run.
    options = [*TINY, "--budget", "9s", "--checkpoint-every", "1s", "--out", "run", "--json"]
    ran = kiln("train", "causal", text, *options, fault=fault)
    rows = metrics(kiln.folder / "run")
    seconds = [row["seconds"] for row in rows]
    assert "Resuming" in ran.stderr and seconds == sorted(seconds) and 6 <= ran.json["train_seconds"] <= 12
    assert [row["step"] for row in rows] == list(range(1, len(rows) + 1))


def test_changed_settings_are_refused_with_the_difference(kiln, copied_run, reference_command, reference):
    assert "--seed: 0 then, 5 now" in kiln.refusal(*reference_command, "--seed", "5")
    assert "lmkiln resume run --budget 50steps" in kiln.refusal(*reference_command, "--budget", "50steps")
    assert (copied_run / "run.toml").read_bytes() == (reference / "run.toml").read_bytes()


def test_changed_data_is_refused_with_the_difference(kiln, copied_run, reference_command, reference):
    other = write_lines(kiln.folder / "other.txt", sentences(300, seed=1))
    stderr = kiln.refusal(*reference_command[:2], other, *reference_command[3:])
    assert "The data has changed" in stderr and "new: " in stderr and "other.txt" in stderr
    assert (copied_run / "run.toml").read_bytes() == (reference / "run.toml").read_bytes()


def test_a_folder_of_other_files_is_left_alone(kiln, reference_command):
    notes = write_lines(kiln.folder / "run" / "notes.txt", ["mine"])
    assert "not a run folder" in kiln.refusal(*reference_command)
    assert list(notes.parent.iterdir()) == [notes]


def test_a_newer_format_is_refused(kiln, copied_run):
    plan = read_json(copied_run / "plan.json") | {"format_version": 99}
    (copied_run / "plan.json").write_text(json.dumps(plan), encoding="utf-8")
    assert "version 99, from a newer lmkiln" in kiln.refusal("resume", "run")


def test_a_stored_run_of_each_format_version_resumes(kiln):
    """Each was stopped at step 6 of 10. expected.json holds the losses of the same run, undisturbed."""
    from lmkiln.config.plan import FORMAT_VERSION

    for version in range(1, FORMAT_VERSION + 1):
        kiln.folder = shutil.copytree(ROOT / "tests/stored" / f"version-{version}", kiln.folder / str(version))
        assert "Resuming from step 6" in kiln("resume", "run").stderr
        losses = [row["loss"] for row in metrics(kiln.folder / "run")]
        expected = read_json(kiln.folder / "expected.json")
        assert max(abs(a - b) for a, b in zip(losses, expected, strict=True)) < 1e-3


def test_no_file_of_a_run_is_a_pickle(reference):
    suffixes = {path.suffix for path in reference.rglob("[!.]*") if path.is_file()}
    assert suffixes <= {".json", ".jsonl", ".toml", ".safetensors", ".md", ".log", ".html"}
