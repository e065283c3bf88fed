"""What all ways of reaching a remote file have in common."""

from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import urlsplit

from lmkiln.data.reading.types import Remote
from lmkiln.util.errors import InputError, import_extra
from lmkiln.util.events import Reporter

CHUNK_BYTES = 1 << 16
TIMEOUT_SECONDS = 30.0
BUSY_STATUSES = frozenset({408, 429, *range(500, 600)} - {501, 505})
_LIBRARIES = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gs"), "hf": ("huggingface_hub", "datasets")}


class Interrupted(Exception):
    """A failure that urllib3 can't repeat by itself: part-way through a response, or in another client."""

    def __init__(self, cause: str, response: Any = None) -> None:
        super().__init__(cause)
        self.response = response  # If the server said that it is busy.


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def public_name(url: str) -> str:
    """Returns the URL without credentials or query."""
    if not is_http(url):
        return url
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def without_credentials(url: str) -> str:
    """Returns the URL with its query, but without a user's name and password."""
    query = urlsplit(url).query if is_http(url) else ""
    return public_name(url) + (f"?{query}" if query else "")


def check_supported(url: str) -> None:
    """Refuses a URL of an unknown kind, one with no valid host, and one whose library is missing."""
    scheme = url.partition("://")[0]
    if scheme in _LIBRARIES:
        import_extra(*_LIBRARIES[scheme], purpose=f"Reading {url}")
    elif not is_http(url):
        raise InputError(f"{scheme}:// is not a kind of URL that lmkiln reads: use http, https, s3, gs or hf.")
    else:
        try:
            valid = bool(urlsplit(url).hostname) and urlsplit(url).port != 0
        except ValueError:
            valid = False
        if not valid:
            raise InputError(f"A source that starts with {scheme}:// has no valid host or port.")


def discard(chunks: Iterable[bytes], count: int, reporter: Reporter) -> Iterator[bytes]:
    """Yields the chunks without their first `count` bytes."""
    for chunk in chunks:
        if count < len(chunk):
            yield chunk[count:]
        elif count >> 22 != (count - len(chunk)) >> 22:  # Once in every 4 MB.
            reporter.progress()
        count = max(0, count - len(chunk))


def check_unchanged(before: Remote, now: Remote) -> None:
    """Raises if a remote file's size or version is no longer what it was."""
    resized = None not in (before.size, now.size) and before.size != now.size
    if resized or (before.version and now.version and before.version != now.version):
        raise InputError(f"{public_name(before.url)} changed while it was being read. Run the command again.")


def gated_error(url: str) -> InputError:
    return InputError(
        f"{public_name(url)} is gated, and you have no access to it.\n"
        "Ask for access on its page on the Hub, then log in to that account with `hf auth login`, or set HF_TOKEN."
    )
