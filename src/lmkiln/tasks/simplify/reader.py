"""Pairs with their controls, which are measured once, in parallel, and kept in the cache."""

import importlib.metadata
import json
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from lmkiln.data.cache.checksums import looks_whole
from lmkiln.data.cache.entries import cached
from lmkiln.data.cache.manifest import Manifest
from lmkiln.data.preparing.records import Records
from lmkiln.data.reading import Record
from lmkiln.tasks.simplify.measures import main, parser_version
from lmkiln.util import machine
from lmkiln.util.errors import InputError, LmkilnError
from lmkiln.util.events import Reporter
from lmkiln.util.files import name_for, read_json, write_json

_PAIRS_IN_A_FILE = 500


class ControlledRecords:
    """Yields the same records, each with its packed controls as its label."""

    def __init__(
        self, records: Records, names: Sequence[str], language: str, parser: str | None, reporter: Reporter
    ) -> None:
        self._records = records
        self._reporter = reporter
        self._settings = [list(names), language, parser]
        versions = [importlib.metadata.version("wordfreq"), parser and parser_version(parser)]
        self.corpora = records.corpora
        self.name = name_for(records.name, list(names), language, versions)
        self._folder, manifest = cached("controls", [self.name], self.corpora[0].about, self._measure, reporter)
        self._files: int = manifest["files"]

    def __iter__(self) -> Iterator[Record]:
        labels = chain.from_iterable(read_json(self._folder / f"{number:06}.json") for number in range(self._files))
        return (record if record.dropped else record._replace(label=str(next(labels))) for record in self._records)

    def _parts(self) -> Iterator[list[tuple[str, ...]]]:
        pairs = (record.texts[:2] for record in self._records if not record.dropped)
        while part := list(islice(pairs, _PAIRS_IN_A_FILE)):
            yield part

    def _measure(self, folder: Path) -> Manifest:
        """Writes a file of controls for each part that has none yet, with a process for each core."""
        self._reporter.phase("measuring the controls", opaque=True)
        total = sum(1 for _ in self._parts())
        parts = enumerate(self._parts())
        lock = threading.Lock()
        failed = threading.Event()

        def take() -> tuple[Path, list[tuple[str, ...]]] | None:
            with lock:
                if failed.is_set():
                    return None
                for number, pairs in parts:
                    file = folder / f"{number:06}.json"
                    if not looks_whole(file):
                        self._reporter.progress(number / total)
                        return file, pairs
            return None

        def work(_: int) -> None:
            program = f"from {main.__module__} import main; main()"
            command = [sys.executable, "-P", "-c", program, json.dumps(self._settings)]
            environment = machine.child_environment() | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
                try:
                    for file, pairs in iter(take, None):
                        write_json(file, _ask(process, pairs))
                except BaseException:
                    failed.set()
                    raise

        processes = max(1, min(total, machine.thread_count()))
        with ThreadPoolExecutor(processes) as pool:
            list(pool.map(work, range(processes)))
        return {"files": total}


def _ask(process: subprocess.Popen[bytes], pairs: list[tuple[str, ...]]) -> list[int]:
    """Sends pairs to a measuring process, and returns their packed controls."""
    assert process.stdin and process.stdout
    with suppress(BrokenPipeError):
        process.stdin.write(json.dumps(pairs).encode() + b"\n")
        process.stdin.flush()
    answer = json.loads(process.stdout.readline() or b"null")
    if isinstance(answer, list):
        return answer
    with suppress(OSError):
        process.stdin.close()
    if answer:
        raise InputError(answer)
    raise LmkilnError(f"Measuring the controls failed with status {process.wait()}. What was finished is kept.")
