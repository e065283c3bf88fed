"""What a file is, from its first bytes and its name."""

import re
from contextlib import closing
from pathlib import Path, PurePosixPath

from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.compression import BrokenArchive
from lmkiln.data.reading.containers.kinds import WEB_PAGE, container_kind
from lmkiln.data.reading.content import content_chunks
from lmkiln.data.reading.encodings import initial_encoding
from lmkiln.data.reading.tokens import has_llmc_header, headerless_format
from lmkiln.data.reading.types import BLANKS, TOKEN_FORMATS, Found, Remote
from lmkiln.util.events import Reporter

HEAD_BYTES = 1 << 13

# Why a file is skipped in a folder, and what to say when it was named.
UNREADABLE = {
    "hidden": "is hidden.",
    "empty": "is empty.",
    "special": "is not a regular file.",
    "not_tokens": "is not a token file.",
    "unsupported": "is in a format that lmkiln doesn't read, or is damaged or locked. Save it as .docx, PDF or text.",
    "lfs_pointer": "is a Git LFS pointer, not the data. Fetch the data with: git lfs pull",
    "web_page": "is a web page, not the data. Use the address of the raw file, or pass --data.format text.",
    "binary": (
        "is a binary file, not text.\nIf it holds token ids, pass --data.format uint16 or int32. "
        "If it is text, name its encoding with --data.encoding."
    ),
}

_FORMAT_BY_SUFFIX = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".jsonlines": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".txt": "text",
}
_COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|xz|bz2)$")
_BINARY_MAGIC = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|\x7fELF|\x93NUMPY|SQLite format|ARROW1|GGUF")
_CONTROL_CHARACTERS = re.compile("[\0-\x06\x0e-\x19\x1c-\x1f]")
_HTML_SUFFIXES = (".html", ".htm", ".xhtml")
_OFFICE_SUFFIXES = (".doc", ".odt", ".odp", ".ppt", ".pptx", ".pages")
_JSON_OBJECTS = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


def suffix_of(name: str) -> str:
    """Returns the name's suffix in lower case, looking past one such as .gz."""
    return PurePosixPath(_COMPRESSED_SUFFIX.sub("", name.lower().replace("\\", "/"))).suffix


def identify(entry: Found, options: ReadOptions, reporter: Reporter) -> str:
    """Returns what the file is: a value of --data.format, a kind of container, or a key of UNREADABLE."""
    suffix = suffix_of(entry.name)
    expected = _FORMAT_BY_SUFFIX.get(suffix) if options.format == "auto" else options.format
    if isinstance(entry.location, Path) and not entry.location.is_file():
        return "special"
    # A request for each of a thousand shards would delay the start of a stream, so their names are trusted.
    streamed_shard = isinstance(entry.location, Remote) and entry.relative and entry.location.size
    if streamed_shard and expected and suffix in _FORMAT_BY_SUFFIX and expected not in TOKEN_FORMATS:
        return expected

    head = b""
    try:
        with closing(content_chunks(entry.location, 0, reporter)) as chunks:
            while len(head) < HEAD_BYTES and (chunk := next(chunks, None)) is not None:
                head += chunk[: HEAD_BYTES - len(head)]
    except BrokenArchive:
        # Reading reports the damage, or skips it.
        if not head.strip():
            return expected or "text"
    if not head:
        return "empty"
    # Sites answer with a viewer or a sign-in page at addresses that look like a file's.
    if "://" in entry.name and options.format == "auto" and expected and WEB_PAGE.match(head):
        return "web_page"
    if options.format in TOKEN_FORMATS:
        is_text = not _is_binary(head.decode("latin-1"))
        return "not_tokens" if entry.relative and is_text and suffix != ".bin" else options.format
    kind = _by_signature(head, suffix) or _by_content(head, suffix, expected, options)
    is_page = suffix in _HTML_SUFFIXES or ("://" in entry.name and WEB_PAGE.match(head))
    return "html" if kind == "text" and is_page and options.format == "auto" else kind


def _by_signature(head: bytes, suffix: str) -> str | None:
    """Returns what a file is, if it has the magic number of a known format."""
    if has_llmc_header(head):
        return "llmc"
    if head.startswith((b"PAR1\x15", b"PAR1\x00")):
        return "parquet"
    if kind := container_kind(head, suffix):
        return kind
    is_office = head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0"))
    if head.startswith(b"{\\rtf") or suffix in (".pdf", ".docx", ".odt") or (is_office and suffix in _OFFICE_SUFFIXES):
        return "unsupported"
    if is_office:
        return "binary"
    if head.startswith(b"version https://git-lfs.github.com/spec/"):
        return "lfs_pointer"
    return "binary" if _BINARY_MAGIC.match(head) else None


def _by_content(head: bytes, suffix: str, expected: str | None, options: ReadOptions) -> str:
    """Returns what a file with no magic number is. `expected` is the format that its name or the user gave."""
    # This goes first, because small uint16 ids can't be told from UTF-16 text.
    if suffix == ".bin" and not expected and not options.encoding and _is_binary(head.decode("latin-1")):
        return headerless_format(head) or "binary"
    encoding, bom_bytes = initial_encoding(head, options.encoding)
    text = head[bom_bytes:].decode(encoding or "utf-8", errors="replace")
    if len(head) < HEAD_BYTES and not text.strip(BLANKS):
        return "empty"
    if _is_binary(text):
        return "binary"
    if expected:
        return expected
    has_no_type = not suffix or suffix[1:].isdecimal()
    return "json" if has_no_type and _JSON_OBJECTS.match(text) else "text"


def _is_binary(text: str) -> bool:
    """Tells binary data from text.

    About one random byte in ten is a control character, but text can hold a stray one too.
    """
    return len(_CONTROL_CHARACTERS.findall(text)) > 1 + len(text) // 50 or text.startswith("\0")
