import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

PROGRAM = """
import json, os, subprocess, sys, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import torch
from lmkiln.devices.idle_threads import spinning_only_when_alone

def spent_waiting():
    time.sleep(1.5)
    values, before = torch.ones(2**17), time.process_time() - time.thread_time()
    for _ in range(20):
        values.neg_()
        time.sleep(0.02)
    return time.process_time() - time.thread_time() - before

with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
    try:
        with spinning_only_when_alone(2):
            during = spent_waiting()
        print(json.dumps([during, spent_waiting()]))
    finally:
        neighbour.kill()
"""


def has_libgomp():
    import torch

    return sys.platform == "linux" and any(Path(torch.__file__).parent.glob("lib/libgomp*"))


def test_threads_stop_spinning_beside_a_busy_process_and_spin_again_after_the_run():
    if not has_libgomp() or len(os.sched_getaffinity(0)) < 2 or not psutil.cpu_times().user:
        pytest.skip("needs libgomp, two CPUs and a count of their use")
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment |= {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2", "MKL_DYNAMIC": "false", "GOMP_SPINCOUNT": "10M"}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, timeout=120)
    during, after = json.loads(output)
    assert during < after / 4
