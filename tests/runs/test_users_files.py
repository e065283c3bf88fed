"""No command destroys a file of the user's."""

import os
import shutil

import pytest
from support import ROOT, TINY, posix_only, reviews, sentences, weights, write_lines

CONFIG = ["# My notes", 'task = "causal"', 'budget = "2steps"', "compile = false", "[data]"]


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_clearing_a_cache_on_a_shared_disk_leaves_the_users_data(kiln):
    cache = kiln.use_own_cache()
    for name in ("data/corpus.txt", "data/books/about.json", "downloads/a@b.pdf", "kernels/mine.so", "demo/talk.txt"):
        write_lines(cache / name, sentences(100))
    mine = snapshot(cache)
    kiln.here("prepare", "causal", cache / "data/corpus.txt")
    assert len(kiln.here("cache", "clear", "--json").json["cleared"]) == 3
    assert snapshot(cache) == mine


def test_a_refused_start_leaves_the_users_folder_as_it_was(kiln):
    write_lines(kiln.folder / "project/run.toml", [*CONFIG, 'sources = ["missing.txt"]'])
    for name in ("wandb_sweep.py", "tensorboard/events", "workers.log"):
        write_lines(kiln.folder / "project" / name, ["mine"])
    mine = snapshot(kiln.folder)
    for command in (["train", "--config", "project/run.toml", "--out", "project"], ["resume", "project"]):
        assert "missing.txt does not exist" in kiln.here(*command, status=2).stderr
        assert snapshot(kiln.folder) == mine
    kiln.here("train", "causal", "missing.txt", "--out", "new", status=2)
    assert snapshot(kiln.folder) == mine


@pytest.mark.parametrize("name", ["model/weights.bin", "metrics.jsonl", "data.json", "tokenizer/vocab.txt"])
def test_a_hand_written_config_does_not_make_the_files_beside_it_a_runs(kiln, text, name):
    write_lines(kiln.folder / "project/run.toml", [*CONFIG, f"sources = ['{text}']"])
    write_lines(kiln.folder / "project" / name, ["{}"])
    mine = snapshot(kiln.folder)
    for command in (["train", "causal", text, "--out", "project"], ["resume", "project"]):
        assert f"would replace ({name.partition('/')[0]})" in kiln.here(*command, status=2).stderr
        assert snapshot(kiln.folder) == mine


def test_a_run_beside_its_config_and_its_data_keeps_both_and_goes_on(kiln):
    write_lines(kiln.folder / "project/text.txt", sentences(300))
    config = write_lines(kiln.folder / "project/run.toml", [*CONFIG, 'sources = ["project/*.txt"]'])
    mine = config.read_bytes()
    assert "run.toml.saved" in kiln.here("train", "--config", config, *TINY, "--out", "project").stderr
    assert (kiln.folder / "project/run.toml.saved").read_bytes() == mine
    config.write_bytes(b"# An edit\n" + config.read_bytes())
    assert kiln.here("resume", "project", "--budget", "3steps", "--json").json["steps"] == 3
    assert (kiln.folder / "project/run.toml.saved-2").read_bytes().startswith(b"# An edit")


@pytest.mark.parametrize("has_record", [True, False], ids=["now", "format 1"])
def test_training_further_keeps_what_the_user_put_in_the_run(kiln, copied_run, reference, has_record):
    if not has_record:
        for record in list(copied_run.rglob(".lmkiln-*.json")):
            record.unlink()
    names = ("model/LICENSE", "model/.git/HEAD", "checkpoints/step-00000035/notes.txt", "checkpoints/best/x")
    mine = [write_lines(copied_run / name, ["mine"]) for name in names]
    card = copied_run / "model/README.md"
    card.write_bytes(edited := card.read_bytes() + b"My own section.")
    assert "kept as README.md.saved" in kiln.here("resume", "run", "--budget", "50steps").stderr
    assert all(path.read_bytes() == b"mine\n" for path in mine) and weights(copied_run) != weights(reference)
    assert [path.read_bytes() for path in copied_run.rglob("*.saved*")] == [edited]
    assert not (copied_run / "checkpoints/step-00000035/model.safetensors").exists()


def test_a_start_of_format_1_that_ended_before_its_plan_starts_again(kiln, text):
    run = shutil.copytree(ROOT / "tests/stored/version-1/run", kiln.folder / "run")
    shutil.rmtree(run / "checkpoints")
    for name in ("plan.json", "metrics.jsonl"):
        (run / name).unlink()
    ran = kiln.here("train", "causal", text, *TINY, "--budget", "2steps", "--out", "run", "--json")
    assert ran.json["steps"] == 2 and not list(run.rglob("*.saved*"))


def test_an_output_is_never_an_input_or_a_part_of_the_run(kiln, classifier, copied_run):
    table = write_lines(kiln.folder / "data/test.csv", reviews(5))
    (copied_run / "model/.lmkiln-files.json").unlink()  # As in any other model's folder.
    mine = snapshot(kiln.folder)
    for command in (
        ["predict", classifier, "--input", table, "--output", "data/../data/test.csv"],
        ["predict", classifier, "--input", "data", "--output", table],
        ["generate", "run", "--input", table, "--output", table],
        ["generate", "run", "--prompt", "a", "--output", "run/model/config.json"],
        ["generate", "run", "--prompt", "a", "--output", "run/metrics.jsonl"],
        ["report", "run", "--out", "run/plan.json"],
    ):
        assert "Name another file" in kiln.here(*command, status=2).stderr
    assert snapshot(kiln.folder) == mine
    for _ in range(2):
        kiln.here("generate", "run", "--prompt", "a", "--max-new-tokens", "1", "--output", "run/model/samples.txt")


def test_a_comparison_that_was_given_no_name_keeps_the_users_page(kiln, reference, encoder):
    write_lines(kiln.folder / "report.html", ["mine"])
    for _ in range(2):
        kiln.here("report", reference, encoder)
    assert [path.read_bytes() for path in kiln.folder.glob("report.html.*")] == [b"mine\n"]


def test_an_export_keeps_the_users_files_and_takes_no_folder_of_theirs(kiln, reference):
    pytest.importorskip("ctranslate2")
    export = ["export", reference, "--to", "ctranslate2", "--quantize", "f32", "--out"]
    write_lines(kiln.folder / "project/lmkiln.json", ['{"valid_loss": 1.5}'])
    assert "not an earlier ctranslate2 export" in kiln.here(*export, "project", status=2).stderr
    kiln.here(*export, "fast")
    before = (kiln.folder / "fast/model.bin").stat().st_size
    mine = write_lines(kiln.folder / "fast/serve.py", ["mine"])
    (kiln.folder / "fast/.lmkiln-files.json").unlink()  # As format version 1 left it.
    kiln.here(*export, "fast", "--quantize", "f16")
    assert mine.exists() and (kiln.folder / "fast/model.bin").stat().st_size < before
    assert not list(kiln.folder.glob("fast/*.saved"))


def test_an_export_replaces_only_its_own_gguf_file(kiln, reference):
    pytest.importorskip("gguf")
    write_lines(kiln.folder / "model.gguf", ["GGUF from elsewhere"])
    for _ in range(2):
        kiln.here("export", reference, "--to", "gguf", "--quantize", "f32", "--out", "model.gguf")
    assert [path.read_bytes() for path in kiln.folder.glob("*.saved*")] == [b"GGUF from elsewhere\n"]


@posix_only
def test_every_file_of_a_run_follows_the_umask(kiln, text):
    earlier = os.umask(0o027)
    try:
        kiln.here("train", "causal", text, *TINY, "--budget", "1step", "--out", "run")
    finally:
        os.umask(earlier)
    files = [path for path in (kiln.folder / "run").rglob("*") if path.is_file()]
    assert len(files) > 15 and {path.stat().st_mode & 0o777 for path in files} == {0o640}
