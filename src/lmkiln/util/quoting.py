"""Quotes a path for the commands that messages suggest."""

import shlex
import subprocess
import sys
from pathlib import Path


def quoted(path: Path | str) -> str:
    """Returns the path as one word for this platform's shell."""
    return subprocess.list2cmdline([str(path)]) if sys.platform == "win32" else shlex.quote(str(path))
