"""From the user's sources to the list of files that will be read."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from lmkiln.config.options import ReadOptions
from lmkiln.data.reading import hub
from lmkiln.data.reading.downloads import download
from lmkiln.data.reading.formats import UNREADABLE, identify, suffix_of
from lmkiln.data.reading.local_files import list_local, without_our_files
from lmkiln.data.reading.remote_files import list_remote
from lmkiln.data.reading.transport import check_supported, public_name
from lmkiln.data.reading.types import TOKEN_FORMATS, Found, Listing, Remote, SourceFile
from lmkiln.util.errors import InputError, import_extra
from lmkiln.util.events import Reporter


def find_files(
    sources: Sequence[str],
    options: ReadOptions,
    reporter: Reporter,
    *,
    downloads: Path | None,
    known: Collection[str] = (),
) -> Listing:
    """Expands the sources. Remote files are copied to `downloads`, or read in place if that is None.

    Files of lmkiln's runs and cache are left out of a folder, unless they are `known`: a run of format version 1 read
    them, and goes on with the same data.
    """
    # Whatever can be refused at once is refused before the first download.
    local = {source: _list_path(source) for source in sources if not _is_url(source)}
    for url in filter(_is_url, sources):
        check_supported(url)
        if hub.is_data_set(url):
            import_extra("datasets", "datasets", f"Reading {url}")
        if options.format == "parquet" or suffix_of(public_name(url)) == ".parquet":
            import_extra("pyarrow", "parquet", f"Reading {public_name(url)}")

    files: list[SourceFile] = []
    skipped: Counter[str] = Counter()
    for index, source in enumerate(sources):
        ours = 0
        if source in local:
            found, ours = without_our_files(local[source], known)
        elif downloads is None:
            found = list_remote(source, options, reporter)
        else:
            found = download(source, options, reporter, downloads)
        readable, reasons = _select(found, index, options, reporter)
        if ours:
            reasons["lmkiln's own"] = ours
        if not readable:
            counts = ", ".join(f"{count} {reason.replace('_', ' ')}" for reason, count in reasons.items())
            detail = f"skipped: {counts}" if counts else "it holds no files"
            raise InputError(f"{public_name(source)} has nothing to read ({detail}).")
        files += readable
        skipped += reasons
    _check_together(files)
    return Listing(files, dict(skipped))


def _is_url(source: str) -> bool:
    return bool(re.match(r"(?!file://)[A-Za-z][A-Za-z0-9+]+://", source))


def _list_path(source: str) -> list[Found]:
    if source.startswith("file://"):
        from urllib.request import url2pathname

        source = url2pathname(urlsplit(source).path)
    return list_local(source)


def _select(
    found: list[Found], source: int, options: ReadOptions, reporter: Reporter
) -> tuple[list[SourceFile], Counter[str]]:
    """Returns the files of one source that can be read, and how many of the others are skipped for each reason."""
    kinds = []
    for number, entry in enumerate(sorted(found, key=lambda entry: entry.relative)):
        kinds.append((entry, "hidden" if entry.hidden else identify(entry, options, reporter)))
        if number % 100 == 0 or isinstance(entry.location, Remote):
            reporter.progress()
    if any(kind not in UNREADABLE and kind not in TOKEN_FORMATS for _, kind in kinds):
        kinds = [(entry, "binary" if _is_stray(entry, kind) else kind) for entry, kind in kinds]

    files = []
    for entry, kind in kinds:
        if kind not in UNREADABLE:
            files.append(SourceFile(entry.name, _size(entry), source, kind in TOKEN_FORMATS, kind, entry.location))
        elif not entry.relative:
            raise InputError(f"{entry.name} {UNREADABLE[kind]}")
    if documents := [entry.name for entry, kind in kinds if kind == "pdf_or_word"]:
        others = f" and {len(documents) - 3} more" if len(documents) > 3 else ""
        reporter.notice(
            f"PDF and Word files were not read: {', '.join(documents[:3])}{others}. Save them as plain text."
        )
    return files, Counter(kind for _, kind in kinds if kind in UNREADABLE)


def _size(entry: Found) -> int:
    return (entry.location.size or 0) if isinstance(entry.location, Remote) else entry.location.stat().st_size


def _is_stray(entry: Found, kind: str) -> bool:
    """Tells whether a file among text files only passes for token ids.

    Almost any bytes do, so only a corpus's size or name makes that credible.
    """
    named_like_data = re.search(r"(train|val|token)[^/]*$", entry.relative.lower())
    return kind in ("uint16", "int32") and _size(entry) < 1_000_000 and not named_like_data


def _check_together(files: list[SourceFile]) -> None:
    """Refuses a mixture of text and token files, and Parquet without its extra."""
    examples = {file.holds_tokens: file.name for file in reversed(files)}
    if len(examples) > 1:
        raise InputError(
            f"{examples[True]} holds token ids, but {examples[False]} holds text.\n"
            "Give only token files or only text; a glob such as '*.bin' picks one kind from a folder."
        )
    if parquet := next((file for file in files if file.format == "parquet"), None):
        import_extra("pyarrow", "parquet", f"Reading {parquet.name}")
