"""Starts a one-node Slurm in namespaces of its own. A two-rank job is submitted, saves before its time limit, is
requeued and finishes; another is cancelled, and stays so. Needs root, slurm-wlm, munge and iproute2."""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import LMKILN, read_lines

SETTINGS = """ClusterName=trial
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={work}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation={work}/state
SlurmdSpoolDir={work}/spool
SlurmctldPidFile={work}/slurmctld.pid
SlurmdPidFile={work}/slurmd.pid
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 State=UNKNOWN
PartitionName=main Nodes={host} Default=YES State=UP
"""


def run(*command, status=0):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout if not status else done.stderr


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(2)


def start_cluster(work):
    run("ip", "link", "set", "lo", "up")
    run("ip", "address", "add", "10.78.0.1/32", "dev", "lo")  # Name look-ups need an address beside 127.0.0.1.
    (work / "slurm.conf").write_text(
        SETTINGS.format(host=socket.gethostname().partition(".")[0], work=work), encoding="utf-8"
    )
    (work / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n", encoding="utf-8")
    (work / "munge.key").write_bytes(os.urandom(128))
    (work / "munge.key").chmod(0o600)
    os.environ["SLURM_CONF"] = str(work / "slurm.conf")
    files = [
        f"--{name}={work}/munge.{name.removesuffix('-file')}"
        for name in ("socket", "key-file", "pid-file", "seed-file")
    ]
    for command in (["munged", "--foreground", "--force", *files], ["slurmctld", "-D"], ["slurmd", "-D"]):
        with (work / f"{command[0]}.log").open("wb") as log:
            subprocess.Popen(command, stdout=log, stderr=log)
        time.sleep(1)
    wait_until(lambda: "idle" in run("sinfo"), 60)


def trial(work, text):
    def status(name):
        return json.loads(run(*LMKILN, "status", work / name, "--json"))

    command = [
        *LMKILN,
        "train",
        "causal",
        text,
        "--model.width",
        64,
        "--launcher",
        "slurm",
        "--slurm.partition",
        "main",
    ]
    assert "Invalid partition" in run(*command[:-1], "absent", "--out", work / "refused", status=2)
    job = [*command, "--processes", 2, "--slurm.time", "2min", "--budget", "100s", "--out", work / "run", "--json"]
    first = json.loads(run(*job))
    assert json.loads(run(*job))["job"] == first["job"], "a second job was submitted"

    def has_ended():
        now = status("run")
        if now["job_state"] == "pending":  # Slurm holds a requeued job back for two minutes.
            subprocess.run(["scontrol", "update", f"JobId={now['job']}", "StartTime=now"])
        return not now["is_live"]

    wait_until(has_ended, 900)
    log = Path(first["log"]).read_text(encoding="utf-8")
    assert status("run")["state"] == "finished" and "Requeueing" in log and "Resuming from step" in log, log
    steps = [json.loads(line)["step"] for line in read_lines(work / "run/metrics.jsonl")]
    assert steps == list(range(1, len(steps) + 1))
    assert json.loads((work / "run/plan.json").read_bytes())["setup"]["processes"] == 2
    print(
        f"Requeued {log.count('Requeueing')} times, and finished:\n{run(*LMKILN, 'status', work / 'run')}", flush=True
    )

    second = json.loads(run(*command, "--budget", "1h", "--out", work / "cancelled", "--json"))
    wait_until(lambda: status("cancelled").get("step"), 180)
    run("scancel", second["job"])
    wait_until(lambda: not status("cancelled")["is_live"], 90)
    ended = status("cancelled")
    assert ended["job_state"] == "cancelled" and f"checkpoint at step {ended['step']:,}" in ended["output"], ended
    print(f"A cancelled job saved step {ended['step']:,}, and was not requeued.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    text = parser.parse_args().text.absolute()
    if os.getpid() != 1:  # The daemons end with the namespaces.
        isolated = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        sys.exit(subprocess.run([*isolated, sys.executable, *sys.argv]).returncode)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            start_cluster(Path(scratch))
            trial(Path(scratch), text)
        except AssertionError:
            for log in [*Path(scratch).glob("*.log"), *Path(scratch).glob("*/slurm/*.out")]:
                print(log.name, *read_lines(log)[-25:], sep="\n  ")
            raise


if __name__ == "__main__":
    main()
