"""Reading from many files that stay open. On a network file system, each open() is a call to the server."""

import os
import sys
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import repeat
from pathlib import Path

import numpy as np

_MANY_DESCRIPTORS = 65536

if sys.platform == "win32":
    _FLAGS = os.O_RDONLY | os.O_BINARY

    def _read_at(descriptor: int, size: int, offset: int) -> bytes:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.read(descriptor, size)

    def _descriptor_limit() -> int:
        return 8192  # The C runtime's.

else:
    import resource

    _FLAGS = os.O_RDONLY
    _read_at = os.pread

    @cache
    def _descriptor_limit() -> int:
        """Returns how many files may be open, after raising the limit as far as is allowed.

        The usual soft limit, 256 or 1,024, is less than a large corpus has shards.
        """
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _MANY_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _MANY_DESCRIPTORS)
        if soft == resource.RLIM_INFINITY or soft >= wanted:
            return wanted
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
        return soft


class OpenFiles:
    """Reads from a list of files. Each is opened when first needed, and closed when this object is collected."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._descriptors: dict[int, int] = {}
        weakref.finalize(self, _close, self._descriptors.values())

    def read(self, numbers: np.ndarray, offsets: np.ndarray, sizes: np.ndarray) -> bytes:
        """Returns, all joined, so many bytes at each offset of the file with each number. The numbers must not fall."""
        parts: list[bytes] = []
        files, counts = np.unique(numbers, return_counts=True)
        next_sizes = iter(sizes.tolist())
        next_offsets = iter(offsets.tolist())
        for number, count in zip(files.tolist(), counts.tolist(), strict=True):
            descriptor = self._descriptors[number] if number in self._descriptors else self._open(number)
            try:
                parts += map(_read_at, repeat(descriptor, count), next_sizes, next_offsets)
            finally:
                if number not in self._descriptors:
                    os.close(descriptor)
        return b"".join(parts)

    def _open(self, number: int) -> int:
        """Opens a file, and keeps it open if there are descriptors to spare."""
        descriptor = os.open(self._paths[number], _FLAGS)
        # A new descriptor is the lowest free number, so this leaves half of them to the rest of the process.
        if descriptor < _descriptor_limit() // 2:
            self._descriptors[number] = descriptor
        return descriptor


def _close(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
