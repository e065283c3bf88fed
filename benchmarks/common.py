"""What the benchmarks share: reading a folder of text, and running a command while watching its memory."""

import gzip
import json
import os
import platform
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

LMKILN = [sys.executable, "-m", "lmkiln"]


def read_file(path):
    """A UTF-8 file's text, gzipped or not, with no help from lmkiln."""
    content = Path(path).read_bytes()
    content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    return content.decode("utf-8-sig").replace("\r\n", "\n")


def read_lines(path):
    return read_file(path).removesuffix("\n").split("\n")


def read_folder(folder):
    return map(read_file, sorted(path for path in Path(folder).rglob("*") if path.is_file()))


@dataclass
class Measured:
    stdout: str
    seconds: float
    peak_bytes: int


def measure(command, output_file, **environment):
    """Run a command. The peak is the largest sum of resident memory over all its processes."""
    started, peak = time.monotonic(), 0
    with Path(output_file).open("w+", encoding="utf-8") as output:
        process = psutil.Popen(list(map(str, command)), stdout=output, env={**os.environ, **environment})
        while process.poll() is None:
            try:
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            except psutil.Error:
                pass  # One of them ended between the two calls.
            time.sleep(0.2)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        return Measured(output.read(), time.monotonic() - started, peak)


def metrics_of(run):
    return list(map(json.loads, read_lines(Path(run) / "metrics.jsonl")))


def spread(values, form):
    return f"median {statistics.median(values):{form}}, from {min(values):{form}} to {max(values):{form}}"


def hardware():
    name = platform.processor() or platform.machine()
    if (cpuinfo := Path("/proc/cpuinfo")).exists():
        lines = cpuinfo.read_text(encoding="utf-8").splitlines()
        name = next((line.split(": ")[1] for line in lines if line.startswith("model name")), name)
    return f"{name}, {psutil.cpu_count()} cores"
