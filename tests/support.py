"""Runs lmkiln as users do: as a command, in real processes."""

import io
import json
import os
import random
import re
import shutil
import subprocess
import sys
import textwrap
import time
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

import lmkiln
from lmkiln.cli import main
from lmkiln.util import machine

ROOT = Path(__file__).parents[1]
ANIMALS = ["cat", "dog", "owl", "fox", "hen"]
TINY = ["--model.layers", "1", "--model.width", "32", "--data.length", "32", "--batch-tokens", "128"]
TINY_OPTIONS = {"model.layers": 1, "model.width": 32, "data.length": 32, "batch_tokens": 128}
# Dropout is on, and 40 steps cross the end of an epoch, so that resuming has something to get wrong.
REFERENCE = [*TINY, "--budget", "40steps", "--model.dropout", "0.1", "--checkpoint-every", "5steps"]
ENCODER = [
    *TINY,
    "--model.width",
    "64",
    "--batch-tokens",
    "512",
    "--budget",
    "200steps",
    "--checkpoint-every",
    "50steps",
    "--out",
    "run",
]
CLASSIFY = ["--budget", "60steps", "--checkpoint-every", "10steps", "--evaluate-every", "20steps", "--out", "run"]
TRANSLATOR = ["--source", "train.en", "--target", "train.de", "--source", "train.en", "--target", "train.fr"]
TRANSLATOR += ["--model.layers", "1", "--model.width", "64", "--model.dropout", "0.05", "--batch-tokens", "512"]
TRANSLATOR += ["--budget", "250steps", "--checkpoint-every", "100steps", "--evaluate-every", "80steps", "--out", "run"]

needs_compiler = pytest.mark.skipif(sys.platform != "linux" or not machine.find_compiler(), reason="needs g++")
needs_int16 = pytest.mark.skipif(
    needs_compiler.args[0] or " avx2 " not in Path("/proc/cpuinfo").read_text(encoding="utf-8"), reason="needs AVX2"
)
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals or limits")


def sentences(count, seed=0):
    """Returns numbered lines of a small language that a tiny model can learn something of."""
    choose = random.Random(seed).choice
    who = ANIMALS
    does = ["sees", "hears", "follows", "likes"]
    where = ["in the garden", "by the river", "at night", "on the hill"]
    return [
        f"{number}: The {choose(who)} {choose(does)} the {choose(who)} {choose(where)}."
        for number in range(seed * count, (seed + 1) * count)
    ]


def toy_pairs(count, seed=0):
    """Returns lines in English, and word for word in two made-up languages that are filed as German and French."""
    english = [line.partition(" ")[2] for line in sentences(count, seed)]
    german = [" ".join(word[::-1] for word in line[:-1].lower().split()) + "." for line in english]
    return {"en": english, "de": german, "fr": [line.upper().replace("THE", "LÈ") for line in english]}


def write_pairs(folder, stem, count, seed=0):
    return {code: write_lines(folder / f"{stem}.{code}", lines) for code, lines in toy_pairs(count, seed).items()}


def reviews(count, seed=0):
    """Returns the lines of a CSV file with a label that is easy to learn."""
    return ["text,label", *(f"{text},{'night' if 'night' in text else 'day'}" for text in sentences(count, seed))]


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("".join(line + "\n" for line in lines).encode())
    return path


def read_json(path):
    return json.loads(Path(path).read_bytes())


def metrics(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_bytes().splitlines()]


def weights(run):
    return (Path(run) / "model" / "model.safetensors").read_bytes()


def train_here(task, *sources, **options):
    """Trains in the test's own process, which saves starting one, and returns the run's folder."""
    return Path(lmkiln.train(task, *sources, launcher="inline", **options)["run"])


def assert_close_runs(run, reference, tolerance=2e-3):
    """Checks for the same data and rates exactly, and the same losses to rounding."""
    assert "valid_loss" in metrics(reference)[-1]
    for row, wanted in zip(metrics(run), metrics(reference), strict=True):
        for name in ("step", "tokens", "position", "blocks", "length", "lr"):
            assert row[name] == wanted[name]
        assert row["loss"] == pytest.approx(wanted["loss"], abs=tolerance)
        assert row.get("valid_loss") == pytest.approx(wanted.get("valid_loss"), abs=tolerance)
        assert row.get("valid_examples") == wanted.get("valid_examples")  # Only a classifier counts them.


def assert_same_run(run, reference):
    """Checks for the same weights and the same metrics, apart from the times."""

    def without_times(rows):
        return [{key: value for key, value in row.items() if key != "seconds"} for row in rows]

    assert without_times(metrics(run)) == without_times(metrics(reference))
    assert weights(run) == weights(reference)


def gradients_of(model, loss):
    """Returns the loss, and all of its gradients as one vector."""
    import torch

    loss.backward()
    return loss.item(), torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).cpu()


def assert_same_gradients(actual, expected, tolerance):
    assert actual[0] == pytest.approx(expected[0], rel=tolerance)
    assert (actual[1] - expected[1]).norm() < tolerance * expected[1].norm()


def assert_card_runs(kiln, run, text=""):
    """Runs the model card's code, offline and from a copy of the model folder, and returns its output."""
    kiln.folder = shutil.copytree(run / "model", kiln.folder / "moved")
    card = (kiln.folder / "README.md").read_text(encoding="utf-8")
    code = re.search(r"```python\n(.*?)```", card, re.S)[1]
    # It runs a second time, in the same process, on a text that is longer than any model's context.
    long = re.sub(r"A dog runs in the park\.|Ada Lovelace lived in London\.", lambda x: f"{x[0]} " * 600, code)
    code = code.replace("A dog runs in the park.", text or "A dog runs in the park.")
    code += f"\nprint = lambda *_: None\n{long}"
    (script := kiln.folder / "card.py").write_text(code, encoding="utf-8")
    output = kiln(program=[script], HF_HUB_OFFLINE="1", PYTHONUTF8="1").stdout.strip()
    assert output and str(run.parents[1]) not in card
    return output


def wait_until(condition, seconds=120):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return found


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@dataclass
class Finished:
    """The output of a command that has ended."""

    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def rows(self):
        return [json.loads(line) for line in self.stdout.splitlines()]


@dataclass
class Running:
    """A command that has been started."""

    process: psutil.Popen

    def worker(self):
        return wait_until(self.process.children)[0]

    def finish(self, status=0, input=None):
        """Waits for the end, checks the exit status, and returns the output."""
        try:
            stdout, stderr = (out.decode().replace("\r\n", "\n") for out in self.process.communicate(input, 300))
        except BaseException:
            self.process.kill()
            raise
        assert self.process.returncode == status, stderr
        assert status != 2 or "Traceback" not in stderr
        return Finished(stdout, stderr)


class Kiln:
    """Runs the command in a folder of its own. Calling it starts a process and waits for its end."""

    def __init__(self, folder, cache):
        self.folder = folder
        self.started = []
        self.environment = {**os.environ, "LMKILN_CACHE": str(cache), "OMP_NUM_THREADS": "1", "no_proxy": "127.0.0.1"}

    def start(self, *arguments, fault=None, program=("-m", "lmkiln"), **environment):
        """Starts the command. Each worker first runs the code in `fault`, with the names of faults/injection.py."""
        if fault:
            paths = filter(None, [str(ROOT / "tests" / "faults"), os.environ.get("PYTHONPATH")])
            environment |= {"PYTHONPATH": os.pathsep.join(paths), "FAULT": textwrap.dedent(fault)}
        process = psutil.Popen(
            [sys.executable, *program, *map(str, arguments)],
            cwd=self.folder,
            env=self.environment | {name: str(value) for name, value in environment.items()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self.started.append(process)
        return Running(process)

    def __call__(self, *arguments, status=0, input=None, **options):
        return self.start(*arguments, **options).finish(status, input)

    def here(self, *arguments, status=0):
        """Calls the command's `main`, with any training inline. It saves seconds where processes aren't the subject."""
        words = list(map(str, arguments))
        if words[0] in ("train", "prepare", "resume"):
            words += ["--launcher", "inline"]
        stdout = io.StringIO()
        stderr = io.StringIO()
        with (
            chdir(self.folder),
            redirect_stdout(stdout),
            redirect_stderr(stderr),
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setenv("LMKILN_CACHE", self.environment["LMKILN_CACHE"])
            found = main(words)
        assert found == status, stderr.getvalue()
        return Finished(stdout.getvalue(), stderr.getvalue())

    def refusal(self, *arguments, **options):
        """Returns the standard error of a command that must end with status 2."""
        return self(*arguments, status=2, **options).stderr

    def use_own_cache(self):
        self.environment["LMKILN_CACHE"] = str(self.folder / "cache")
        return self.folder / "cache"
