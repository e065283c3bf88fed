"""Two nodes under torchrun, in network namespaces of their own. The link is cut in mid-run; both must exit with the
cause, and the same command must then finish the run. Needs root and iproute2."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import read_lines

STEPS, TIMEOUT = 200, 8
NODES = [f"lmkiln-{os.getpid()}-{number}" for number in range(2)]


def ip(*words):
    subprocess.run(["ip", *words], check=True)


def connect():
    for node in NODES:
        ip("netns", "add", node)
    ip("link", "add", "wire", "netns", NODES[0], "type", "veth", "peer", "name", "wire", "netns", NODES[1])
    for number, node in enumerate(NODES):
        ip("-n", node, "address", "add", f"10.77.0.{number + 1}/24", "dev", "wire")
        for link in ("lo", "wire"):
            ip("-n", node, "link", "set", link, "up")


def start(work, text, port):
    """Each node has a cache of its own, and they share the run folder."""
    options = ["--model.width", "64", "--data.length", "32", "--batch-tokens", "256", "--budget", f"{STEPS}steps"]
    options += ["--checkpoint-every", "10steps", "--stall-timeout", str(TIMEOUT), "--out", work / "run"]
    nodes = []
    for number, node in enumerate(NODES):
        torchrun = ["-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={number}", "--master-addr=10.77.0.1"]
        command = [
            sys.executable,
            *torchrun,
            f"--master-port={port}",
            "-m",
            "lmkiln",
            "train",
            "causal",
            text,
            *options,
        ]
        environment = os.environ | {"LMKILN_CACHE": str(work / node), "OMP_NUM_THREADS": "1"}
        with (work / f"{node}.log").open("wb") as log:
            nodes.append(
                subprocess.Popen(["ip", "netns", "exec", node, *command], stdout=log, stderr=log, env=environment)
            )
    return nodes


def trial(work, text, nodes):
    def logs():
        return [(work / f"{node}.log").read_text(encoding="utf-8") for node in NODES]

    nodes += start(work, text, 29500)
    while not list(work.glob("run/checkpoints/step-000000[2-9]*")):
        assert all(node.poll() is None for node in nodes), logs()
        time.sleep(0.02)
    ip("-n", NODES[1], "link", "set", "wire", "down")
    cut = time.monotonic()
    statuses = [node.wait(TIMEOUT + 60) for node in nodes]
    print(f"Both exited within {time.monotonic() - cut:.0f} s of the cut, with statuses {statuses}:")
    for status, log in zip(statuses, logs(), strict=True):
        causes = [line for line in log.splitlines() if "the network between them has failed" in line]
        assert status and causes, log
        print(" ", causes[0])

    ip("-n", NODES[1], "link", "set", "wire", "up")
    nodes += start(work, text, 29501)
    assert [node.wait(300) for node in nodes[2:]] == [0, 0], logs()
    assert [json.loads(line)["step"] for line in read_lines(work / "run/metrics.jsonl")] == list(range(1, STEPS + 1))
    print(next(line for line in logs()[0].splitlines() if line.startswith("Resuming")), "The run finished.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    text, nodes = parser.parse_args().text.absolute(), []
    with tempfile.TemporaryDirectory() as scratch:
        try:
            connect()
            trial(Path(scratch), text, nodes)
        finally:
            for node in nodes:
                node.terminate()
                node.wait()
            for name in NODES:
                subprocess.run(["ip", "netns", "delete", name])


if __name__ == "__main__":
    main()
