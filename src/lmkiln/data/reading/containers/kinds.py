"""The kinds of container, how each is recognised, and which of them this installation can unpack."""

import re
from collections.abc import Collection
from importlib.util import find_spec

from lmkiln.util.errors import require_extra

# Each function is named and not imported, since most need the extra.
UNPACKERS = {
    "zip": "archives:zip_members",
    "tar": "archives:tar_members",
    "pdf": "pdf:pdf_members",
    "word": "markup:word_members",
    "epub": "markup:epub_members",
    "html": "markup:html_members",
    "workbook": "workbooks:workbook_members",
}
ARCHIVES = ("zip", "tar")
INSTALL = 'Install the readers of documents with: pip install "lmkiln[documents]"'
_MODULES = ("pypdfium2", "python_calamine", "mammoth", "bs4", "lxml")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_ZIPS_BY_SUFFIX = {".docx": "word", ".docm": "word", ".epub": "epub", ".zip": "zip"}
_ZIP = b"PK\x03\x04"
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"
WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html)", re.IGNORECASE)


def available_kinds() -> list[str]:
    return list(UNPACKERS if all(map(find_spec, _MODULES)) else ARCHIVES)


def require_kinds(kinds: Collection[str], purpose: str) -> None:
    if set(kinds) - set(ARCHIVES):
        for module in _MODULES:
            require_extra(module, "documents", purpose)


def container_kind(head: bytes, suffix: str) -> str | None:
    """Returns the kind of a binary container, from its first bytes and its name."""
    if head.startswith(b"%PDF-") or (suffix == ".pdf" and b"%PDF-" in head[:1024]):
        return "pdf"
    if head[257:263] in (b"ustar\0", b"ustar "):
        return "tar"
    if head.startswith((_ZIP, _OLD_OFFICE)) and suffix in _WORKBOOK_SUFFIXES:
        return "workbook"
    if not head.startswith(_ZIP):
        return None
    if suffix in _ZIPS_BY_SUFFIX:
        return _ZIPS_BY_SUFFIX[suffix]
    if b"application/epub+zip" in head[:100]:
        return "epub"
    if b"[Content_Types].xml" in head or b"_rels/" in head:  # An Office file whose name doesn't say which.
        return "word" if b"word/" in head else "workbook" if b"xl/" in head else None
    return None if suffix else "zip"  # Weights, wheels and much else are zip files too.
