"""Writes metrics.jsonl: one flushed line a step, and each step once, however often the run is resumed."""

import json
import math
import os
from pathlib import Path
from typing import Any


class MetricsLog:
    def __init__(self, path: Path, size: int) -> None:
        """Continues after the first `size` bytes, which is what the checkpoint had seen."""
        self._file = path.open("a+b")
        length = self._file.seek(0, os.SEEK_END)
        if length < size:  # Someone has cut it short. Keep its whole lines.
            self._file.seek(0)
            size = sum(len(line) for line in self._file if line.endswith(b"\n"))
        self._file.truncate(size)
        self._file.seek(size)

    def write(self, row: dict[str, Any]) -> None:
        self._file.write(json.dumps(json_safe(row)).encode() + b"\n")
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def sync(self) -> int:
        """Flushes the file to the disk, and returns its size."""
        os.fsync(self._file.fileno())
        return self._file.tell()


def json_safe(row: dict[str, Any]) -> dict[str, Any]:
    """Returns the row with None for each NaN or infinity, which JSON does not have."""
    return {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in row.items()}
