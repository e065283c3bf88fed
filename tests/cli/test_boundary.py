"""What a disk, a stream, a signal or a file's name can do to a command."""

import errno
import os
import signal
import subprocess
import sys

import pytest
from support import TINY, posix_only, reviews, sentences, wait_until, write_lines

import lmkiln
from lmkiln.data.reading.corpus import Corpus

pytestmark = posix_only
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full, or names of any bytes")
LATIN_1 = os.fsdecode(b"r\xe9sum\xe9")


def in_shell(kiln, line):
    """Runs a line in which `kiln` is the command."""
    script = f'kiln() {{ "$0" -m lmkiln "$@"; }}; {line}'
    return subprocess.run(
        ["sh", "-c", script, sys.executable], cwd=kiln.folder, env=kiln.environment, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("line", "status", "stdout", "stderr"),
    [
        ("kiln records a.txt >&-", 0, "", ""),
        ("kiln records absent.txt 2>&-", 2, "", ""),
        ("kiln score --hypotheses - --references a.txt <&-", 2, "", "unequal line counts"),
        pytest.param("kiln records a.txt > /dev/full", 1, "", "No space left", marks=linux_only),
        pytest.param("kiln records absent.txt 2> /dev/full", 2, "", "", marks=linux_only),
        ("ulimit -f 0; kiln train causal a.txt --out run", 1, "", "The disk may be full"),
    ],
)
def test_closed_streams_and_full_disks_give_one_line_at_most(kiln, line, status, stdout, stderr):
    write_lines(kiln.folder / "a.txt", ["Hello"])
    ended = in_shell(kiln, line)
    assert (ended.returncode, ended.stdout) == (status, stdout)
    assert stderr in ended.stderr and ended.stderr.count("\n") == bool(stderr)


@pytest.mark.parametrize(
    ("name", "told"), [("n" * 300, "too long"), ("~no-such-user/run", "home folder"), ("a\0b", "NUL|no run.toml")]
)
def test_the_functions_refuse_impossible_paths(name, told):
    with pytest.raises(lmkiln.InputError, match=told):
        lmkiln.status(name)
    with pytest.raises(lmkiln.InputError, match=told):
        next(lmkiln.batches(name))


@pytest.mark.parametrize(
    ("error", "status", "told"),
    [
        (MemoryError(), 1, "Out of memory"),
        (OSError(errno.EROFS, "Read-only file system", "there"), 2, "there: Read-only"),
        (OSError(errno.EIO, "Input/output error", "there"), 1, "there: Input/output"),
        (Exception("No space left on device (os error 28)"), 1, "disk may be full"),
    ],
)
def test_the_functions_explain_the_systems_errors(monkeypatch, error, status, told):
    def fail(*_):
        raise error

    monkeypatch.setattr(Corpus, "find", fail)
    with pytest.raises(lmkiln.LmkilnError, match=told) as caught:
        next(lmkiln.records("a.txt"))
    assert caught.value.status == status and caught.value.__cause__ is error


@pytest.mark.parametrize(("number", "status", "restarts"), [("ENOSPC", 1, 0), ("EACCES", 2, 0), ("EIO", 1, 3)])
def test_a_worker_is_restarted_only_for_an_error_that_may_pass(kiln, text, number, status, restarts):
    fault = f"""
        import errno

        @around("lmkiln.training.jobs:run")
        def _(*_):
            raise OSError(errno.{number}, os.strerror(errno.{number}), "there")
    """
    told = kiln("train", "causal", text, "--out", "run", fault=fault, status=status).stderr
    assert told.count("Restarting") == restarts and "there" in told and "Traceback" not in told


@pytest.mark.parametrize("number", ["SIGTERM", "SIGHUP"])
def test_a_signal_removes_the_half_written_output(kiln, reference, number):
    output = write_lines(kiln.folder / "out.txt", ["earlier"])
    running = kiln.start("generate", reference, "--input", "-", "--output", output)
    wait_until(lambda: len(list(kiln.folder.iterdir())) > 1)
    running.process.send_signal(getattr(signal, number))
    assert running.finish(143).stderr == ""
    assert list(kiln.folder.iterdir()) == [output] and output.read_bytes() == b"earlier\n"


def test_a_closed_terminal_saves_the_run(kiln, reference_command):
    fault = "at_step([3], lambda _: (kill('SIGHUP'), signal_supervisor('SIGHUP')))"
    told = kiln(*reference_command, fault=fault, status=143).stderr
    assert "Stopped, with a checkpoint at step 3" in told


def test_an_error_cannot_steer_the_terminal(kiln):
    told = kiln.here("records", "\x1b]0;title\x07.txt", status=2).stderr
    assert "\ufffd]0;title\ufffd.txt does not exist" in told


@linux_only
def test_what_must_be_utf8_is_refused_with_the_reason(kiln, text, reference):
    told = kiln.here("train", "causal", text, "--out", LATIN_1, status=2).stderr
    assert r"r\xe9sum\xe9 is not UTF-8" in told and not list(kiln.folder.iterdir())
    assert "UTF-8" in kiln.here("generate", reference, "--prompt", LATIN_1, status=2).stderr


@pytest.mark.parametrize("out", ["one\ntwo", "run-%j", "a\\b"])
def test_a_folder_that_slurm_would_misread_is_refused(tmp_path, text, out):
    with pytest.raises(lmkiln.InputError, match="Slurm would not take as text"):
        lmkiln.train("causal", text, launcher="slurm", out=tmp_path / out)
    assert not list(tmp_path.iterdir())


def test_quotes_and_dollars_stay_text_in_a_batch_script(tmp_path, text):
    out = tmp_path / 'it\'s "$HOME" `pwd`; #1'
    script = lmkiln.train("causal", text, launcher="slurm", out=out, dry_run=True)["script"]
    shown = subprocess.run(["sh", "-c", f'srun() {{ printf "%s\\n" "$@"; }}\n{script}'], capture_output=True, text=True)
    assert shown.stdout.splitlines()[-1] == str(out / "slurm") and not shown.stderr


@linux_only
@pytest.mark.parametrize(("task", "suffix", "lines"), [("causal", ".txt", sentences), ("classify", ".csv", reviews)])
def test_data_whose_name_is_not_utf8_trains_and_resumes(kiln, task, suffix, lines):
    data = write_lines(kiln.folder / (LATIN_1 + suffix), lines(100))
    kiln.here("train", task, data, *TINY, "--budget", "2steps", "--out", "run")
    assert kiln.here("resume", "run", "--budget", "4steps", "--json").json["steps"] == 4
