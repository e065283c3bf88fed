"""One attempt at listing or reading files on S3, GCS or the Hub, through fsspec."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from lmkiln.data.reading.transport import (
    BUSY_STATUSES,
    CHUNK_BYTES,
    TIMEOUT_SECONDS,
    Interrupted,
    check_unchanged,
    gated_error,
)
from lmkiln.data.reading.types import Found, Remote
from lmkiln.util.errors import InputError

_OBJECT_BLOCK_BYTES = 8 << 20


def list_objects(url: str) -> list[Found]:
    """Returns the files that a URL names: one file, all below a prefix, or the matches of a glob."""
    scheme = url.partition("://")[0]
    with object_store_errors(url):
        store, path = _object_store(url)
        commit = _hub_commit(store, path) if scheme == "hf" else None

        def described(name: str, info: dict[str, Any]) -> Remote:
            remote = _describe_object(name, info)
            return replace(remote, hub_address=_hub_address(store, info["name"], commit)) if commit else remote

        if glob.has_magic(path):
            infos = store.glob(path, detail=True)
            root = path[: min(path.find(mark) for mark in "*?[" if mark in path)].rpartition("/")[0]
        elif (info := store.info(path))["type"] == "file":
            return [Found(url, "", described(url, info))]
        else:
            infos = store.find(path, detail=True)
            root = path.rstrip("/")
        urls = {key: f"{scheme}://{key.lstrip('/')}" for key in infos}
        return [
            Found(urls[key], key.removeprefix(root).lstrip("/"), described(urls[key], info))
            for key, info in infos.items()
            if info["type"] == "file" and not key.endswith("/")
        ]


def _hub_commit(store: Any, path: str) -> str | None:
    """Returns the commit that a Hub path is at, or None for a bucket, which has no history."""
    from huggingface_hub import HfApi

    place = store.resolve_path(path)
    if not hasattr(place, "repo_id"):
        return None
    if re.fullmatch(r"[0-9a-f]{40}", place.revision):
        return str(place.revision)
    store.invalidate_cache(path)  # A listing that this process made earlier may be of an older commit.
    return HfApi().repo_info(place.repo_id, repo_type=place.repo_type, revision=place.revision).sha


def _hub_address(store: Any, path: str, commit: str) -> str:
    """Returns the HTTP address of a Hub file as it is at this commit."""
    from huggingface_hub import hf_hub_url

    place = store.resolve_path(path)
    return hf_hub_url(place.repo_id, place.path_in_repo, repo_type=place.repo_type, revision=commit)


def read_object(remote: Remote, offset: int, end: int | None) -> Iterator[bytes]:
    """Yields the file's bytes from `offset` to `end`, after checking that it has not changed."""
    with object_store_errors(remote.url):
        store, path = _object_store(remote.url)
        store.invalidate_cache(path)
        check_unchanged(remote, _describe_object(remote.url, store.info(path)))
        if end is not None:
            yield store.cat_file(path, start=offset, end=end)
            return
        with store.open(path, "rb", block_size=_OBJECT_BLOCK_BYTES) as stream:
            stream.seek(offset)
            yield from iter(lambda: stream.read(CHUNK_BYTES), b"")


def _object_store(url: str) -> tuple[Any, str]:
    """Returns the URL's fsspec file system, and its path in that."""
    from fsspec.core import url_to_fs

    # s3fs repeats botocore's own attempts, and both together would be silent for long enough to be a stall.
    s3 = {"connect_timeout": TIMEOUT_SECONDS, "read_timeout": TIMEOUT_SECONDS, "retries": {"total_max_attempts": 1}}
    settings: dict[str, dict[str, Any]] = {"s3": {"config_kwargs": s3}, "gs": {"requests_timeout": TIMEOUT_SECONDS}}
    store, path = url_to_fs(url, **settings.get(url.partition("://")[0], {}))
    return store, path


def _describe_object(url: str, info: dict[str, Any]) -> Remote:
    versions = (info.get(key) for key in ("ETag", "etag", "blob_id", "generation", "mtime", "LastModified"))
    return Remote(url, info["size"], str(next(filter(None, versions), "")))


@contextmanager
def object_store_errors(url: str) -> Iterator[None]:
    """Turns a store's errors into an InputError where trying again can't help, and otherwise into Interrupted."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each store's client has exception classes of its own
        response = _response_behind(error)
        if response is not None and response.headers.get("X-Error-Code") == "GatedRepo":
            raise gated_error(url) from None
        if response is not None and response.status_code in BUSY_STATUSES:
            raise Interrupted(f"the server answered {response.status_code}", response) from None
        if isinstance(error, FileNotFoundError):
            raise InputError(f"{url} does not exist, or your credentials don't give access to it.") from None
        if isinstance(error, PermissionError):
            raise InputError(f"{url}: access was refused ({error}). Check your credentials.") from None
        raise Interrupted(str(error) or type(error).__name__) from None


def _response_behind(error: BaseException | None) -> Any:
    """Returns the HTTP response behind an error, if any.

    The Hub's errors carry one, but `datasets` wraps them in its own.
    """
    while error and not hasattr(getattr(error, "response", None), "status_code"):
        error = error.__cause__
    return getattr(error, "response", None)
