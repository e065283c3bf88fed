"""Time and memory of preparing a folder of text and ten times as much, and the wait for the first step."""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import LMKILN, hardware, measure, read_folder

PEERS = [[], ["--sample-by", "paragraph"], ["--sample-by", "paragraph", "--processes", str(os.cpu_count())]]


def write_copies(texts, folder, copies):
    """Each copy has its own first line, so that no two files are equal."""
    folder.mkdir()
    for copy, (number, text) in itertools.product(range(copies), enumerate(texts)):
        (folder / f"{copy:03}-{number:04}.txt").write_bytes(f"Copy {copy}\n{text}".encode())
    return sum(path.stat().st_size for path in folder.iterdir())


def seconds_to_first_step(arguments, run, cache):
    """From the start of the command to the first line of metrics.jsonl."""
    started, metrics = time.monotonic(), run / "metrics.jsonl"
    command = [*LMKILN, "train", "causal", *arguments, "--out", run]
    process = subprocess.Popen(command, env={**os.environ, "LMKILN_CACHE": str(cache)}, stdout=subprocess.DEVNULL)
    while not (metrics.exists() and metrics.stat().st_size):
        if process.poll() is not None:
            raise subprocess.CalledProcessError(process.returncode, command)
        time.sleep(0.05)
    seconds = time.monotonic() - started
    process.terminate()
    process.wait()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a folder of UTF-8 text files, gzipped or not")
    parser.add_argument("--stream-bytes", type=float, default=5e9)
    arguments = parser.parse_args()
    texts = list(read_folder(arguments.text))
    print(hardware(), flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)

        def prepare(name, cache, *options):
            command = [*LMKILN, "prepare", "causal", *options]
            measured = measure(command, work / "output", LMKILN_CACHE=str(work / cache))
            print(f"{name}: {measured.seconds:.1f} s, {measured.peak_bytes / 1e6:.0f} MB", flush=True)

        for copies in (1, 10):
            text, cache = work / f"text-{copies}", f"cache-{copies}"
            size = write_copies(texts, text, copies)
            prepare(f"lmkiln, {size / 1e6:.0f} MB, new tokenizer", cache, text)
            seconds = seconds_to_first_step([text], work / f"run-{copies}", work / cache)
            print(f"  first step, data prepared: {seconds:.1f} s", flush=True)

        # The race is on the text itself: copies would flatter a tokenizer that remembers words.
        tokenizer = work / "run-1" / "tokenizer"
        prepare("lmkiln, given tokenizer", "cache-given", work / "text-1", "--tokenizer", tokenizer)
        for number, settings in enumerate(PEERS):
            peer = [sys.executable, Path(__file__).with_name("datasets_peer.py"), work / "text-1", tokenizer]
            measured = measure([*peer, work / f"peer-{number}", *settings], work / "output")
            print(
                f"datasets.map {' '.join(settings)}: {float(measured.stdout):.1f} s without imports, "
                f"{measured.peak_bytes / 1e6:.0f} MB",
                flush=True,
            )

        shutil.rmtree(work / "text-10")
        size = write_copies(texts, work / "stream", round(arguments.stream_bytes / (size / 10) + 0.5))
        options = [work / "stream", "--data.stream", "--tokenizer", tokenizer]
        seconds = seconds_to_first_step(options, work / "run-stream", work / "cache-stream")
        print(f"first step of a stream of {size / 1e9:.1f} GB, empty cache: {seconds:.1f} s")


if __name__ == "__main__":
    main()
