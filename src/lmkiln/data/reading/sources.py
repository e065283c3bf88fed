"""From the user's sources to the list of files that will be read."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from lmkiln.config.options import ReadOptions
from lmkiln.config.plan import FORMAT_VERSION
from lmkiln.data.reading import hub
from lmkiln.data.reading.containers.kinds import available_kinds, require_kinds
from lmkiln.data.reading.downloads import download
from lmkiln.data.reading.formats import suffix_of
from lmkiln.data.reading.local_files import list_local, without_our_files
from lmkiln.data.reading.remote_files import list_remote
from lmkiln.data.reading.selection import Selection
from lmkiln.data.reading.transport import check_supported, public_name
from lmkiln.data.reading.types import FirstReading, Found, Listing, SourceFile
from lmkiln.util.errors import InputError, import_extra
from lmkiln.util.events import Reporter


def find_files(
    sources: Sequence[str],
    options: ReadOptions,
    reporter: Reporter,
    *,
    downloads: Path | None,
    known: FirstReading | None = None,
) -> Listing:
    """Expands the sources. Remote files are copied to `downloads`, or read in place if that is None.

    A run that has begun gives what is `known` of its first reading, so that it goes on with the same data.
    """
    known = known or FirstReading((), available_kinds(), FORMAT_VERSION)
    require_kinds(known.containers, "This run")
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
            found, ours = without_our_files(local[source], known.files)
        elif downloads is None:
            found = list_remote(source, options, reporter)
        else:
            found = download(source, options, reporter, downloads)
        selection = Selection(options, known.containers, reporter)
        readable = selection.files(found, index)
        reasons = selection.skipped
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
