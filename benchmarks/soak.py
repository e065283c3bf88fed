"""Kills runs at random moments, and checks that each still ends on the undisturbed run's weights and metrics.

A run starts with an empty cache, and the same command is repeated after each kill until it finishes.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
from common import LMKILN, hardware

STEPS = 240
OPTIONS = ["--budget", f"{STEPS}steps", "--model.dropout", "0.1", "--checkpoint-every", "4steps", "--device", "cpu"]
OPTIONS += ["--model.layers", "1", "--model.width", "64", "--batch-tokens", "512", "--vocab-size", "1024"]


def write_text(file):
    """Enough for several shards, so that a preparation can be killed between them."""
    choices = random.Random(0)
    words = ["".join(choices.choices("etaoinshrdlu", k=choices.randint(2, 8))) for _ in range(3000)]
    with file.open("w", encoding="utf-8") as text:
        for _ in range(300_000):
            print(*choices.choices(words, k=12), file=text)


class Life:
    """One run, from an empty cache to its end."""

    def __init__(self, folder, text):
        self.run, self.cache, self.log = folder / "run", folder / "cache", folder / "log"
        self.command = [*LMKILN, "train", "causal", text, *OPTIONS, "--out", self.run]
        folder.mkdir()

    def start(self):
        environment = {**os.environ, "LMKILN_CACHE": str(self.cache), "OMP_NUM_THREADS": "1"}
        with self.log.open("ab") as log:
            return psutil.Popen(self.command, env=environment, stdout=log, stderr=subprocess.STDOUT)

    def staged(self):
        return {*self.run.glob(".staging-*"), *self.run.glob("checkpoints/.staging-*")}

    def logged(self):
        metrics = self.run / "metrics.jsonl"
        return metrics.stat().st_mtime_ns if metrics.exists() and metrics.stat().st_size else 0

    def is_prepared(self):
        return (self.run / "data.json").exists()

    def outcome(self):
        rows = [json.loads(line) for line in (self.run / "metrics.jsonl").read_bytes().splitlines()]
        return (self.run / "model/model.safetensors").read_bytes(), [row | {"seconds": None} for row in rows]


def kill_once(life, choices):
    """What the run was doing when it was killed, or None if it finished first."""
    logged, leftovers = life.logged(), life.staged()
    process = life.start()

    def wait(condition):
        while process.poll() is None and not condition():
            time.sleep(0.001)

    def pause(most):
        until = time.monotonic() + choices.uniform(0, most)
        wait(lambda: time.monotonic() > until)

    # Uniform moments would nearly all fall into the seconds that importing torch takes.
    aim = choices.choice(["start", "steps", "steps", "save", "save"]) if life.is_prepared() else "start"
    if aim == "start":
        pause(9 if life.is_prepared() else 4)
    else:
        wait(lambda: life.logged() not in (0, logged))
        pause(1.5)
        if aim == "save":
            wait(lambda: life.staged() - leftovers)
            pause(0.004)
    if process.poll() is not None:
        assert process.returncode == 0, life.log.read_text(encoding="utf-8")
        return None
    family = [process]
    with suppress(psutil.Error):
        family += process.children(recursive=True)
    for member in reversed(family):
        with suppress(psutil.Error):
            member.kill()
    psutil.wait_procs(family[:1])
    if not life.is_prepared():
        return "preparing"
    return "saving" if life.staged() - leftovers else "training" if life.logged() not in (0, logged) else "starting"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--lanes", type=int, default=2, help="runs at once, each on one thread")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    kills, finished, lock = Counter(), Counter(), threading.Lock()
    print(hardware(), flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        write_text(work / "text.txt")
        undisturbed = Life(work / "undisturbed", work / "text.txt")
        assert undisturbed.start().wait() == 0, undisturbed.log.read_text(encoding="utf-8")
        expected = undisturbed.outcome()
        assert [row["step"] for row in expected[1]] == list(range(1, STEPS + 1))

        def lane(number):
            choices = random.Random(f"{arguments.seed} {number}")
            while kills.total() < arguments.kills:
                life = Life(work / f"lane-{number}", work / "text.txt")
                while kills.total() < arguments.kills and (doing := kill_once(life, choices)):
                    with lock:
                        kills[doing] += 1
                assert life.start().wait() == 0, life.log.read_text(encoding="utf-8")
                with lock:
                    finished["identical" if life.outcome() == expected else "different"] += 1
                    print(f"{kills.total()} kills {dict(kills)}; runs {dict(finished)}", flush=True)
                shutil.rmtree(life.run.parent)

        with ThreadPoolExecutor(arguments.lanes) as pool:
            list(pool.map(lane, range(arguments.lanes)))
    raise SystemExit(1 if finished["different"] else 0)


if __name__ == "__main__":
    main()
