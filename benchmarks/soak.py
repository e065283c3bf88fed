"""Kills every task at random moments, and checks that each run still ends on the undisturbed run's bytes.

A run starts with an empty cache. It trains, is extended, and is exported twice to the same place. Each command is
repeated after each kill until it finishes. After every kill, a model that has been saved must still be there, and
so must the files that the user has put beside it.

Importing torch takes longer than these runs do. So most commands are forked from a process that has imported it,
and train with `--launcher inline`. The others are started as a user would start them, with their supervisor.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
from common import LMKILN, hardware
from safetensors.numpy import load_file
from soak_jobs import COMMON, STEPS, jobs, write_data

PRELOADED = ["lmkiln.cli", "lmkiln.training.jobs", "lmkiln.training.startup", "lmkiln.exports.conversion", "peft"]
PRELOADED += [f"transformers.models.{name}.modeling_{name}" for name in ("qwen3", "modernbert", "mbart")]
PRELOADED += ["gguf", "ctranslate2", "sacrebleu", "torch._dynamo"]
USERS_FILES = ("LICENSE", ".git/HEAD")


def run_command(arguments, cache, log, is_supervised):
    """Runs in the forked process."""
    os.environ["LMKILN_CACHE"] = str(cache)
    output = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    if is_supervised:
        os.execv(LMKILN[0], [*LMKILN, *arguments])
    from lmkiln.cli import main

    sys.exit(main(arguments if arguments[0] == "export" else [*arguments, "--launcher", "inline"]))


class Life:
    """One run, from an empty cache to its exports."""

    def __init__(self, folder, job):
        arguments, formats = job
        self.folder = folder
        self.run = folder / "run"
        self.exports = folder / "exports"
        self.commands = [["train", *arguments, *COMMON, "--out", self.run]]
        self.commands.append(["resume", self.run, "--budget", f"{STEPS + 20}steps"])
        for name in formats:
            export = ["export", self.run, "--to", name, "--out", self.exports / name, "--quantize"]
            self.commands += [[*export, "f32"], [*export, "f16"]]
        self.must_stay = set()
        folder.mkdir()

    def start(self, command, is_supervised):
        arguments = (list(map(str, command)), self.folder / "cache", self.folder / "log", is_supervised)
        process = multiprocessing.get_context("forkserver").Process(target=run_command, args=arguments)
        process.start()
        return process

    def check_ending(self, process):
        process.join()
        assert process.exitcode == 0, (self.folder / "log").read_text(encoding="utf-8")[-3000:]
        for folder in filter(Path.is_dir, (self.run / "model", self.exports / "ctranslate2")):
            for name in USERS_FILES:
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(b"mine")
        self.check_nothing_is_lost()

    def check_nothing_is_lost(self):
        assert all(file.exists() for file in self.must_stay), f"a file of {self.folder} was lost"
        if (self.run / "model").exists():
            assert load_file(self.run / "model/model.safetensors")
            assert json.loads((self.run / "model/config.json").read_bytes())
        self.must_stay = {self.folder / name for name in self.published() if ".staging" not in name}
        self.must_stay = {file for file in self.must_stay if ".lmkiln-incoming" not in file.parts}

    def published(self):
        files = [*self.run.glob("model/**/*"), *self.exports.rglob("*")]
        return sorted(file.relative_to(self.folder).as_posix() for file in files if file.is_file())

    def unfinished_writes(self):
        """Returns what is being written now, or was when a command was killed, each with the name of that work."""
        places = {self.run / "checkpoints": "checkpoint", self.run / "model": "model"}
        places |= {self.exports: "export", self.exports / "ctranslate2": "export"}
        found = set()
        for folder, work in places.items():
            for pattern in (".staging-*", ".lmkiln-incoming"):
                found |= {(work, path) for path in folder.glob(pattern)}
        if self.logged():  # The first model is staged in the run's folder, as the tokenizer is before any step.
            found |= {("model", path) for path in self.run.glob(".staging-*/")}
        return found

    def logged(self):
        with suppress(FileNotFoundError):
            return (self.run / "metrics.jsonl").stat().st_size
        return 0

    def outcome(self):
        rows = [json.loads(line) | {"seconds": None} for line in (self.run / "metrics.jsonl").read_bytes().splitlines()]
        # The card holds the time taken and the data's path, and a record holds the card's checksum.
        varying = ("README.md", ".lmkiln-files.json")
        files = {name: name.endswith(varying) or (self.folder / name).read_bytes() for name in self.published()}
        return rows, files, self.unfinished_writes()


def kill_once(life, command, choices, supervised_share):
    """Returns what the command was doing when it was killed, or None if it finished first."""
    logged = life.logged()
    leftovers = life.unfinished_writes()
    is_supervised = choices.random() < supervised_share
    process = life.start(command, is_supervised)

    def writing():
        with suppress(OSError):
            return {work for work, _ in life.unfinished_writes() - leftovers}
        return set()

    def wait(condition):
        while process.is_alive() and not condition():
            time.sleep(0.002)

    def pause(most):
        until = time.monotonic() + choices.uniform(0, most)
        wait(lambda: time.monotonic() > until)

    # Uniform moments would nearly all miss the saves, which take milliseconds.
    aims = ["export"] * 2 if command[0] == "export" else ["start", "steps", "checkpoint", "model", "model"]
    aim = choices.choice([*aims, "nothing"])
    if aim == "start":
        pause(6 if is_supervised else 1.5)
    elif aim == "steps":
        wait(lambda: life.logged() > logged)
        pause(0.5)
    else:
        wait(lambda: aim in writing())
        if aim != "checkpoint" and choices.random() < 0.4:  # While the new files take the place of the old.
            wait(lambda: any(path.name == ".lmkiln-incoming" for _, path in life.unfinished_writes()) or not writing())
        else:
            pause({"export": 0.3, "model": 0.03}.get(aim, 0.004))
    with suppress(psutil.Error):
        for member in [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]:
            with suppress(psutil.Error):
                member.kill()
    process.join()
    if process.exitcode >= 0:
        life.check_ending(process)
        return None
    life.check_nothing_is_lost()
    if any(path.name == ".lmkiln-incoming" for _, path in life.unfinished_writes() - leftovers):
        return "swapping files"
    if work := writing():
        return f"writing: {min(work)}"
    if not (life.run / "data.json").exists():
        return "preparing"
    return "training or validating" if life.logged() > logged else "starting or ending"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--lanes", type=int, default=2, help="runs at once, each on one thread")
    parser.add_argument("--supervised", type=float, default=0.1, help="the share of commands that are not forked")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "CT2_USE_MKL": "1"}
    multiprocessing.set_forkserver_preload(PRELOADED)
    kills = Counter()
    by_job = Counter()
    finished = Counter()
    lock = threading.Lock()
    print(hardware(), flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        write_data(work)
        all_jobs = jobs(work, decoder=work / "undisturbed-0/run")
        expected = {}
        for number, (name, job) in enumerate(all_jobs.items()):
            life = Life(work / f"undisturbed-{number}", job)
            for command in life.commands:
                life.check_ending(life.start(command, is_supervised=False))
            expected[name] = life.outcome()
            assert [row["step"] for row in expected[name][0]] == list(range(1, STEPS + 21))

        def lane(number):
            choices = random.Random(f"{arguments.seed} {number}")
            while kills.total() < arguments.kills and not finished["different"]:
                with lock:
                    name = min(all_jobs, key=lambda name: by_job[name])
                    by_job[name] += 1
                life = Life(work / f"lane-{number}", all_jobs[name])
                for command in life.commands:
                    while doing := kill_once(life, command, choices, arguments.supervised):
                        with lock:
                            kills[doing] += 1
                is_same = life.outcome() == expected[name]
                with lock:
                    finished["identical" if is_same else "different"] += 1
                    print(f"{name}: {kills.total()} kills {dict(kills)}; runs {dict(finished)}", flush=True)
                if not is_same:
                    print(f"It differs, and is kept in {shutil.copytree(work, f'{work}-kept')}", flush=True)
                shutil.rmtree(life.folder)

        with ThreadPoolExecutor(arguments.lanes) as pool:
            list(pool.map(lane, range(arguments.lanes)))
    print(f"Runs by job: {dict(by_job)}")
    raise SystemExit(1 if finished["different"] else 0)


if __name__ == "__main__":
    main()
