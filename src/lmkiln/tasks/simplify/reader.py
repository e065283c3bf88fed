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

from lmkiln.data.cache.checksums import looks_whole, verified
from lmkiln.data.cache.entries import Manifest
from lmkiln.data.preparing.records import Records
from lmkiln.data.reading import Record
from lmkiln.tasks.simplify.measures import main, parser_version
from lmkiln.util import machine
from lmkiln.util.errors import InputError, LmkilnError
from lmkiln.util.events import Reporter
from lmkiln.util.files import name_for, read_json, write_json

_PAIRS_IN_A_FILE = 500


class ControlledRecords:
    """Each record's label is its packed controls."""

    def __init__(
        self, records: Records, names: Sequence[str], language: str, parser: str | None, reporter: Reporter
    ) -> None:
        self._records, self._reporter, self._settings = records, reporter, [list(names), language, parser]
        versions = [importlib.metadata.version("wordfreq"), parser and parser_version(parser)]
        self.corpora, self.name = records.corpora, name_for(records.name, list(names), language, versions)
        self._folder, manifest = verified("controls", [self.name], self.corpora[0].about, self._measure, reporter)
        self._files: int = manifest["files"]

    def __iter__(self) -> Iterator[Record]:
        labels = chain.from_iterable(read_json(self._folder / f"{number:06}.json") for number in range(self._files))
        return (record if record.dropped else record._replace(label=str(next(labels))) for record in self._records)

    def _parts(self) -> Iterator[list[tuple[str, ...]]]:
        pairs = (record.texts[:2] for record in self._records if not record.dropped)
        while part := list(islice(pairs, _PAIRS_IN_A_FILE)):
            yield part

    def _measure(self, folder: Path) -> Manifest:
        self._reporter.phase("measuring the controls", opaque=True)
        total, lock, failed = sum(1 for _ in self._parts()), threading.Lock(), threading.Event()
        parts = enumerate(self._parts())

        def take() -> tuple[Path, list[tuple[str, ...]]] | None:
            with lock:
                for number, pairs in () if failed.is_set() else parts:
                    if not looks_whole(file := folder / f"{number:06}.json"):
                        self._reporter.progress(number / total)
                        return file, pairs
            return None

        def work(_: int) -> None:
            program = f"from {main.__module__} import main; main()"
            command = [sys.executable, "-P", "-c", program, json.dumps(self._settings)]
            environment = machine.child_environment() | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as helper:
                try:
                    while part := take():
                        write_json(part[0], _ask(helper, part[1]))
                except BaseException:
                    failed.set()
                    raise

        helpers = max(1, min(total, machine.thread_count()))
        with ThreadPoolExecutor(helpers) as pool:
            list(pool.map(work, range(helpers)))
        return {"files": total}


def _ask(helper: subprocess.Popen[bytes], pairs: list[tuple[str, ...]]) -> list[int]:
    assert helper.stdin and helper.stdout
    with suppress(BrokenPipeError):
        helper.stdin.write(json.dumps(pairs).encode() + b"\n")
        helper.stdin.flush()
    answer = json.loads(helper.stdout.readline() or b"null")
    if isinstance(answer, list):
        return answer
    with suppress(OSError):
        helper.stdin.close()
    if answer:
        raise InputError(answer)
    raise LmkilnError(f"Measuring the controls failed with status {helper.wait()}. What was finished is kept.")
