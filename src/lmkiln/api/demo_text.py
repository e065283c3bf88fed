"""Text that every Python installation has: its reference manual and its standard library's docstrings."""

import re
import sysconfig
from contextlib import suppress
from pathlib import Path

from lmkiln.util.files import write_text

_DOCSTRING = re.compile(r':\n[ \t]*r?"""(.*?)"""', re.DOTALL)
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "pydoc_data"}
_SHORTEST_PARAGRAPH = 40  # Shorter ones are mostly headings and signatures.


def write_demo_text(file: Path) -> None:
    """Writes each distinct paragraph of prose on a line of its own."""
    texts: list[str] = []
    with suppress(ImportError):
        from pydoc_data.topics import topics

        texts += dict.fromkeys(topics.values())
    library = Path(sysconfig.get_path("stdlib"))
    packages = [path for path in library.iterdir() if path.is_dir() and path.name not in _NOT_THE_LIBRARY]
    modules = list(library.glob("*.py"))
    for package in packages:
        modules += package.rglob("*.py")
    for module in sorted(modules):
        if _NOT_THE_LIBRARY.isdisjoint(module.relative_to(library).parts):
            texts += _DOCSTRING.findall(module.read_text(encoding="utf-8", errors="replace"))
    paragraphs = (" ".join(part.split()) for text in texts for part in re.split(r"\n\s*\n", text))
    prose = (text for text in dict.fromkeys(paragraphs) if len(text) >= _SHORTEST_PARAGRAPH and ">>>" not in text)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_text(file, "\n".join(prose) + "\n")
