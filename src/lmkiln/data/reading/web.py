"""Files over HTTP, through urllib3. fsspec would hide each response's status, length and ETag, which resuming needs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.exceptions import HTTPError, MaxRetryError, ProtocolError

from lmkiln.data.reading.outages import Outage, describe
from lmkiln.data.reading.transport import (
    CHUNK_BYTES,
    TIMEOUT_SECONDS,
    Interrupted,
    check_unchanged,
    discard,
    gated_error,
    is_http,
    public_name,
    without_credentials,
)
from lmkiln.data.reading.types import Found, Remote
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter


def list_http(url: str, outage: Outage) -> list[Found]:
    """Returns the one file that an HTTP address names, with its size and version."""
    # Signed URLs allow only GET, and some servers answer every HEAD with an error or a length of 0.
    with _response(url, "HEAD", {}, outage.retries.new(status_forcelist=())) as response:
        if response.status < 400 and response.headers.get("Content-Length") != "0":
            return [Found(public_name(url), "", _describe(url, response))]
    with _response(url, "GET", {}, outage.retries) as response:
        _check_status(url, response)
        return [Found(public_name(url), "", _describe(url, response))]


def read_http(remote: Remote, offset: int, end: int | None, outage: Outage, reporter: Reporter) -> Iterator[bytes]:
    """Yields the bytes from `offset` on. If there is an `end` they stop there, unless the server can't send a part."""
    with _get(remote, offset, end, outage) as response:
        first_byte = 0
        if response.status == 206:
            found = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
            if not found or int(found[1]) > offset:
                raise Interrupted("the server sent the wrong part of the file")
            first_byte = int(found[1])
        if remote.size is None and not {"content-length", "transfer-encoding"} & set(map(str.lower, response.headers)):
            reporter.notice(f"The server gives no length for {public_name(remote.url)}, so a cut would go unnoticed.")
        yield from discard(iter(lambda: response.read1(CHUNK_BYTES), b""), offset - first_byte, reporter)


def serves_parts(remote: Remote, outage: Outage) -> bool:
    """Tells whether the server answers range requests."""
    if not is_http(remote.url):
        return True
    with _get(remote, 0, 1, outage) as response:
        return response.status == 206


@contextmanager
def _get(remote: Remote, offset: int, end: int | None, outage: Outage) -> Iterator[urllib3.BaseHTTPResponse]:
    """Requests a range of the file, and checks that the file has not changed."""
    headers = {}
    if end:
        headers["Range"] = f"bytes={offset}-{end - 1}"
    elif offset:
        headers["Range"] = f"bytes={offset}-"
    if remote.hub_address:
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        headers |= build_hf_headers(library_name="lmkiln")
    with _response(remote.hub_address or remote.url, "GET", headers, outage.retries) as response:
        _check_status(remote.url, response)
        now = _describe(remote.url, response)
        # A Hub address holds the commit, and its ETag is not the version that the listing gave.
        check_unchanged(remote, replace(now, version="") if remote.hub_address else now)
        yield response


@contextmanager
def _response(
    url: str, method: str, headers: dict[str, str], retries: urllib3.Retry
) -> Iterator[urllib3.BaseHTTPResponse]:
    """Makes one request. urllib3 follows redirects, and takes no password or token along to another host."""
    parts = urlsplit(url)
    proxy = None if proxy_bypass(parts.netloc.rpartition("@")[2]) else getproxies().get(parts.scheme)
    try:
        response = _connections(proxy).request(
            method,
            without_credentials(url),
            headers={"user-agent": "lmkiln", **urllib3.make_headers(basic_auth=_login(url)), **headers},
            retries=retries,
            timeout=TIMEOUT_SECONDS,
            preload_content=False,
            decode_content=False,
        )
    except MaxRetryError:
        raise InputError(f"{public_name(url)} redirects in a circle. Check the address.") from None
    except HTTPError as error:
        raise InputError(f"{public_name(url)} could not be fetched: {type(error).__name__}.") from None
    try:
        yield response
    except HTTPError as error:
        cause = "the connection was dropped" if isinstance(error, ProtocolError) else describe(error)
        raise Interrupted(cause) from None
    finally:
        response.close()  # One that was read to its end has already handed its connection back, to be used again.
        response.release_conn()


@cache
def _connections(proxy: str | None) -> urllib3.PoolManager:
    if not proxy:
        return urllib3.PoolManager()
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    return urllib3.ProxyManager(public_name(proxy), proxy_headers=urllib3.make_headers(proxy_basic_auth=_login(proxy)))


def _login(url: str) -> str | None:
    """Returns the URL's `user:password`, if it has one.

    make_headers encodes it as Latin-1, so unquoting with that sends the very bytes that the URL spells.
    """
    parts = urlsplit(url)
    if not parts.username:
        return None
    return unquote(f"{parts.username}:{parts.password or ''}".encode().decode("latin-1"), "latin-1")


def _check_status(url: str, response: urllib3.BaseHTTPResponse) -> None:
    if response.headers.get("X-Error-Code") == "GatedRepo":
        raise gated_error(url)
    if response.status >= 300:
        answer = f"the server answered {response.status} {response.reason}"
        raise InputError(f"{public_name(url)}: {answer}. Check the address and your access to it.")


def _describe(url: str, response: urllib3.BaseHTTPResponse) -> Remote:
    headers = response.headers
    size = headers.get("Content-Range" if response.status == 206 else "Content-Length", "").split("/")[-1]
    version = headers.get("ETag", "").removeprefix("W/") or headers.get("Last-Modified", "")
    return Remote(url, int(size) if size.isdecimal() else None, version)
