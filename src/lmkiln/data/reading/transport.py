"""One attempt at listing or reading a remote file: HTTP by the standard library, the rest by fsspec.

HTTP has its own client because resuming needs each response's status, length and ETag.
"""

import base64
import glob
import string
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote, urlsplit

from lmkiln.data.reading.types import Found, Remote
from lmkiln.errors import InputError, import_extra
from lmkiln.events import Reporter

if TYPE_CHECKING:
    from http.client import HTTPResponse

CHUNK_BYTES = 1 << 16
TIMEOUT_SECONDS = 30.0
_OBJECT_BLOCK_BYTES = 8 << 20
_LIBRARIES = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gs"), "hf": ("huggingface_hub", "datasets")}


class Unreachable(Exception):
    """A failure that another attempt may not meet."""


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def public_name(url: str) -> str:
    """The URL without credentials or query."""
    if not is_http(url):
        return url
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def without_credentials(url: str) -> str:
    query = urlsplit(url).query if is_http(url) else ""
    return public_name(url) + (f"?{query}" if query else "")


def check_supported(url: str) -> None:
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
    """The chunks without their first `count` bytes."""
    for chunk in chunks:
        if count < len(chunk):
            yield chunk[count:]
        elif count >> 22 != (count - len(chunk)) >> 22:
            reporter.progress()
        count = max(0, count - len(chunk))


def list_once(url: str) -> list[Found]:
    if is_http(url):
        with _http_errors(url), _http_headers(url) as response:
            return [Found(public_name(url), "", _describe(url, response))]
    scheme = url.partition("://")[0]
    with object_store_errors(url):
        store, path = _object_store(url)
        if glob.has_magic(path):
            infos = store.glob(path, detail=True)
            root = path[: min(path.find(mark) for mark in "*?[" if mark in path)].rpartition("/")[0]
        elif (info := store.info(path))["type"] == "file":
            return [Found(url, "", _describe_object(url, info))]
        else:
            infos, root = store.find(path, detail=True), path.rstrip("/")
    urls = {key: f"{scheme}://{key.lstrip('/')}" for key in infos}
    return [
        Found(urls[key], key.removeprefix(root).lstrip("/"), _describe_object(urls[key], info))
        for key, info in infos.items()
        if info["type"] == "file" and not key.endswith("/")
    ]


def read_once(remote: Remote, offset: int, reporter: Reporter) -> Generator[bytes, None, None]:
    if not is_http(remote.url):
        with object_store_errors(remote.url):
            store, path = _object_store(remote.url)
            store.invalidate_cache(path)
            _check_unchanged(remote, _describe_object(remote.url, store.info(path)))
            with store.open(path, "rb", block_size=_OBJECT_BLOCK_BYTES) as stream:
                stream.seek(offset)
                yield from iter(lambda: stream.read(CHUNK_BYTES), b"")
        return
    with _http_errors(remote.url), _request(remote.url, "GET", offset) as response:
        _check_unchanged(remote, _describe(remote.url, response))
        first_byte = 0
        if response.status == 206:
            first_byte = int(response.headers.get("Content-Range", "").split("-")[0].removeprefix("bytes "))
        if first_byte > offset:
            raise Unreachable("the server sent the wrong part of the file")
        if remote.size is None and response.length is None and not response.chunked:
            reporter.notice(f"The server gives no length for {public_name(remote.url)}, so a cut would go unnoticed.")
        yield from discard(iter(lambda: response.read1(CHUNK_BYTES), b""), offset - first_byte, reporter)
        if response.length:
            raise Unreachable("the connection was dropped")


def _check_unchanged(before: Remote, now: Remote) -> None:
    resized = None not in (before.size, now.size) and before.size != now.size
    if resized or (before.version and now.version and before.version != now.version):
        raise InputError(f"{public_name(before.url)} changed while it was being read. Run the command again.")


def _request(url: str, method: str, offset: int = 0) -> "HTTPResponse":
    from urllib.request import Request, build_opener

    request = Request(quote(without_credentials(url), safe=string.punctuation), method=method)
    request.add_header("User-Agent", "lmkiln")
    if offset:
        request.add_header("Range", f"bytes={offset}-")
    parts = urlsplit(url)
    if parts.username:
        login = unquote(f"{parts.username}:{parts.password or ''}").encode()
        # Unredirected, so that the password doesn't follow a redirect to another host.
        request.add_unredirected_header("Authorization", "Basic " + base64.b64encode(login).decode())
    response: HTTPResponse = build_opener().open(request, timeout=TIMEOUT_SECONDS)
    return response


def _http_headers(url: str) -> "HTTPResponse":
    from urllib.error import HTTPError

    try:
        response = _request(url, "HEAD")
        if response.headers.get("Content-Length") != "0":
            return response
        response.close()
    except HTTPError as error:
        error.close()
    # Signed URLs allow only GET, and some servers answer every HEAD with a length of 0.
    return _request(url, "GET")


def _describe(url: str, response: "HTTPResponse") -> Remote:
    headers = response.headers
    size = headers.get("Content-Range" if response.status == 206 else "Content-Length", "").split("/")[-1]
    version = headers.get("ETag", "").removeprefix("W/") or headers.get("Last-Modified", "")
    return Remote(url, int(size) if size.isdecimal() else None, version)


@contextmanager
def _http_errors(url: str) -> Iterator[None]:
    from http.client import HTTPException, IncompleteRead
    from urllib.error import HTTPError

    try:
        yield
    except HTTPError as error:
        error.close()
        answer = f"the server answered {error.code} {error.reason}"
        if error.code >= 500 or error.code in (408, 429):
            raise Unreachable(answer) from None
        raise InputError(f"{public_name(url)}: {answer}. Check the address and your access to it.") from None
    except IncompleteRead:
        raise Unreachable("the connection was dropped") from None
    except (OSError, HTTPException, ValueError) as error:
        raise Unreachable(str(getattr(error, "reason", error))) from None


def _object_store(url: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    settings: dict[str, dict[str, Any]] = {
        "s3": {"config_kwargs": {"connect_timeout": TIMEOUT_SECONDS, "read_timeout": TIMEOUT_SECONDS}},
        "gs": {"requests_timeout": TIMEOUT_SECONDS},
    }
    store, path = url_to_fs(url, **settings.get(url.partition("://")[0], {}))
    return store, path


def _describe_object(url: str, info: dict[str, Any]) -> Remote:
    versions = (info.get(key) for key in ("ETag", "etag", "blob_id", "generation", "mtime", "LastModified"))
    return Remote(url, info["size"], str(next(filter(None, versions), "")))


@contextmanager
def object_store_errors(url: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{url} does not exist, or your credentials don't give access to it.") from None
    except PermissionError as error:
        raise InputError(f"{url}: access was refused ({error}). Check your credentials.") from None
    except Exception as error:  # each store's client has exception classes of its own
        raise Unreachable(str(error) or type(error).__name__) from None
