import gzip
import io
import json
import math
import os
import random
import socket
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

import fsspec
import pyarrow
import pyarrow.parquet
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from lmkiln.config.options import ReadOptions
from lmkiln.data.reading import fingerprint, read_pieces, web
from lmkiln.util.errors import InputError

TEXT = "".join(f"line {number}\n" for number in range(20_000))


@pytest.fixture(params=["download", "stream"])
def downloads(request, tmp_path):
    return tmp_path / "downloads" if request.param == "download" else None


@pytest.mark.parametrize(("ranges", "chunked"), [(True, False), (False, False), (False, True)])
def test_dropped_connections_lose_nothing(reader, server, downloads, ranges, chunked):
    server.ranges = ranges
    server.chunked = chunked
    server.drops = [0, 100, 70_000, 80_000, 90_001, 150_000]
    assert reader.records(server.serve("/my café.txt", TEXT.encode()), downloads=downloads) == [TEXT]
    assert any(server.gets), "no range was asked for"


def test_retries_are_bounded_and_leave_no_copy(reader, server, clock, downloads):
    server.drops = [100] + [0] * 50
    message = reader.refusal(server.serve("/a.txt", TEXT.encode()), downloads=downloads)
    assert "could not be fetched: the connection was dropped" in message
    assert clock.now == pytest.approx(360)
    assert not [path for path in reader.folder.rglob("*") if path.is_file()]


def test_busy_servers_and_those_without_head(reader, server, downloads):
    server.allows_head = False
    server.errors = [503, 429, 500]
    assert reader.records(server.serve("/a.txt", gzip.compress(b"text")), downloads=downloads) == ["text\n"]


@pytest.mark.parametrize("retry_after", ["1", "soon"])
@pytest.mark.parametrize("while_listing", [True, False])
def test_five_busy_minutes_are_waited_out_aloud(reader, server, clock, retry_after, while_listing):
    url = server.serve("/a.txt", TEXT.encode())
    files = None if while_listing else reader.find(url).files
    server.busy_until = math.inf
    server.retry_after = retry_after
    clock.on_sleep = lambda: clock.now > 300 and setattr(server, "busy_until", 0)
    pieces = read_pieces((files or reader.find(url).files)[0], ReadOptions(), reader.reporter)
    assert "".join(piece.text for piece in pieces) == TEXT
    assert 300 < clock.now < 330 and len(server.requests) < 30
    assert reader.notices.count("answered 503 Service Unavailable. Trying again for up to") == 1
    assert sum(event["kind"] == "progress" for event in reader.events) > clock.now


def test_a_server_that_is_gone_for_five_minutes_is_waited_for(reader, server, clock, monkeypatch):
    file = reader.find(server.serve("/a.txt", b"text")).files[0]
    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda *asked: (look_up if clock.now > 300 else no_such_host)(*asked))
    with ThreadPoolExecutor(1) as pool:
        pieces = pool.submit(lambda: list(read_pieces(file, ReadOptions(), reader.reporter))).result()
    assert [piece.text for piece in pieces] == ["text\n"] and clock.now > 300


def test_retry_after_is_honoured_unless_it_is_too_long(reader, server, clock):
    url = server.serve("/a.txt", b"text")
    server.busy_until = math.inf
    server.retry_after = "100"
    clock.on_sleep = lambda: setattr(server, "busy_until", 0)
    assert reader.records(url) == ["text\n"] and clock.now == 100
    server.busy_until = math.inf
    server.retry_after = "7200"
    assert "asked for a wait of 7200 s" in reader.refusal(url) and clock.now == 100


def no_such_host(*asked):
    raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")


def test_a_wrong_address_fails_quickly(reader, server, clock, monkeypatch):
    assert "404" in reader.refusal(server.address + "/absent.txt") and clock.now == 0
    server.redirects["/a.txt"] = "/a.txt"
    assert "redirects in a circle" in reader.refusal(server.address + "/a.txt") and clock.now == 0
    monkeypatch.setattr(socket, "getaddrinfo", no_such_host)
    message = reader.refusal(server.address + "/a.txt?key=secret")
    assert "Name or service not known" in message and "secret" not in message and clock.now <= 5


def test_a_password_does_not_follow_a_redirect(reader, server, servers):
    elsewhere = servers()
    server.redirects["/a.txt"] = elsewhere.serve("/b.txt", b"text")
    assert reader.records(server.address.replace("//", "//ann:s%C3%A9@") + "/a.txt") == ["text\n"]
    assert server.requests[-1][2]["Authorization"] == "Basic YW5uOnPDqQ=="
    assert not any("Authorization" in headers for _, _, headers in elsewhere.requests)


def test_a_proxy_is_used(reader, server, servers, monkeypatch):
    proxy = servers()
    proxy.serve("/a.txt", b"text")
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", proxy.address.replace("//", "//ann:secret@"))
    assert reader.records(server.address + "/a.txt") == ["text\n"] and not server.requests
    assert proxy.requests[-1][2]["proxy-authorization"] == "Basic YW5uOnNlY3JldA=="


def test_a_silent_server_times_out(reader, server, monkeypatch):
    monkeypatch.setattr(web, "TIMEOUT_SECONDS", 0.05)
    server.stalled = True
    assert "timed out" in reader.refusal(server.serve("/a.txt", b"text"))


def test_credentials_are_sent_but_not_shown_or_stored(reader, server):
    url = server.serve("/a.txt", b"text").replace("//", "//ann:secret@") + "?key=secret"
    assert reader.find(url, downloads=reader.folder).files[0].name == server.address + "/a.txt"
    assert server.requests[-1][1] == "/a.txt?key=secret"
    assert server.requests[-1][2]["Authorization"] == "Basic YW5uOnNlY3JldA=="
    assert not any(b"secret" in path.read_bytes() for path in reader.folder.glob("*/*"))
    message = reader.refusal(url.replace("a.txt", "b.txt"))
    assert "404" in message
    assert "secret" not in message


def test_a_copy_is_reused_until_the_file_changes(reader, server):
    url = server.serve("/a.txt", b"one")
    assert reader.records(url, downloads=reader.folder) == reader.records(url, downloads=reader.folder)
    assert len(server.gets) == 1
    assert any(event.get("fraction") == 1 for event in reader.events)
    server.serve("/a.txt", b"two")
    assert reader.records(url, downloads=reader.folder) == ["two\n"]
    server.errors = [503] * 10
    assert reader.records(url, downloads=reader.folder) == ["two\n"]
    assert "Using the copy" in reader.notices


def test_racing_jobs_share_one_copy(reader, server):
    url = server.serve("/a.txt", TEXT.encode())
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: reader.records(url, downloads=reader.folder), range(4)))
    assert results == [[TEXT]] * 4
    assert len(list(reader.folder.glob("*/*"))) == 2


def test_a_stream_notices_a_changed_file(reader, server):
    url = server.serve("/a.txt", b"one")
    files = reader.find(url).files
    server.serve("/a.txt", b"two")
    assert fingerprint(files, reader.reporter) != fingerprint(reader.find(url).files, reader.reporter)
    with pytest.raises(InputError, match="changed while it was being read"):
        list(read_pieces(files[0], ReadOptions(), reader.reporter))


@pytest.mark.parametrize("ranges", [True, False])
def test_a_stream_resumes(reader, server, small_blocks, ranges):
    server.ranges = ranges
    reader.assert_resumes(server.serve("/a.txt", TEXT[:200].encode()))
    assert "bytes=56-" in server.gets


def test_remote_parquet(reader, server, downloads):
    stream = io.BytesIO()
    lines = TEXT.split("\n")[:-1]
    pyarrow.parquet.write_table(pyarrow.table({"text": lines}), stream, row_group_size=8000)
    server.drops = [100, 30_000]
    url = server.serve("/a.parquet", stream.getvalue())
    assert reader.records(url, downloads=downloads) == lines


def parquet_file(rows_in_a_group):
    """About 16 MB, of which the text is two thirds."""
    noise = random.Random(0)
    columns = {name: [noise.randbytes(size).hex() for _ in range(5000)] for name, size in (("id", 550), ("text", 1100))}
    stream = io.BytesIO()
    layout = {"row_group_size": rows_in_a_group, "compression": "none", "write_statistics": False}
    pyarrow.parquet.write_table(pyarrow.table(columns), stream, **layout)
    return stream.getvalue(), columns["text"]


@pytest.mark.parametrize("rows_in_a_group", [10, 200, 1000])
def test_a_parquet_stream_is_downloaded_about_once(reader, server, rows_in_a_group):
    content, texts = parquet_file(rows_in_a_group)
    assert reader.records(server.serve("/a.parquet", content)) == texts
    assert server.sent < 1.2 * len(content) and len(server.requests) < 30


def test_parquet_from_a_server_that_sends_no_parts(reader, server):
    content, texts = parquet_file(200)
    server.ranges = False
    assert reader.records(server.serve("/a.parquet", content)) == texts
    assert server.sent < 2.2 * len(content) and "Without --data.stream it is downloaded once" in reader.notices


def test_an_outage_is_not_taken_for_damage_to_parquet(reader, server):
    pieces = reader.pieces(server.serve("/a.parquet", parquet_file(200)[0]), skip_damaged=True)
    next(pieces)
    server.busy_until = math.inf
    with pytest.raises(InputError, match="Gave up after 360 s"):
        assert not any(piece.dropped for piece in pieces)


def test_a_web_page_in_place_of_data_is_refused(reader, server, downloads):
    url = server.serve("/a.txt", b"\n<!DOCTYPE html>\n<html>Sign in</html>")
    assert "is a web page" in reader.refusal(url, downloads=downloads)


def test_bad_urls(reader):
    assert "ftp:// is not" in reader.refusal("ftp://127.0.0.1/a.txt")
    assert "no valid host" in reader.refusal("http:///a.txt")


@pytest.fixture
def bucket(monkeypatch):
    """An in-memory file system in the place of s3fs."""

    class Bucket(MemoryFileSystem):
        protocol = "s3"
        cachable = False
        store: ClassVar = {}
        pseudo_dirs: ClassVar = [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("s3://"))

    monkeypatch.setitem(sys.modules, "s3fs", types.ModuleType("s3fs"))
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "s3", Bucket)
    return fsspec.filesystem("s3")


def test_object_stores(reader, bucket, downloads):
    bucket.pipe({"b/in/2.txt": b"two", "b/in/1/a.csv": b"text\none", "b/in/.keep": b"x", "b/in/3.txt": b""})
    assert reader.records("s3://b/in", downloads=downloads) == ["one", "two\n"]
    assert reader.find("s3://b/in/", downloads=downloads).skipped == {"hidden": 1, "empty": 1}
    assert reader.records("s3://b/*/2.*", downloads=downloads) == ["two\n"]
    assert reader.records("s3://b/in/2.txt", downloads=downloads) == ["two\n"]
    assert "does not exist" in reader.refusal("s3://b/out", downloads=downloads)


CARD = b"""---
configs:
- {config_name: en, data_files: [{split: train, path: en-train*}, {split: test, path: en-test*}]}
- {config_name: fr, data_files: [{split: train, path: fr-train*}]}
---
"""
READ_FROM_HUB = """
import json, pathlib, sys
import datasets.config
from lmkiln.config.options import ReadOptions
from lmkiln.data.reading import find_files, read_pieces
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter

datasets.config.USE_PARQUET_EXPORT = False  # it would ask a second host
for source, settings, folder in json.loads(sys.argv[1]):
    options = ReadOptions(**settings)
    try:
        files = find_files([source], options, Reporter(), downloads=folder and pathlib.Path(folder)).files
        print(json.dumps([piece.text for file in files for piece in read_pieces(file, options, Reporter())]))
    except InputError as error:
        print(json.dumps(str(error)))
"""


def serve_data_set(server, files):
    tree = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in files.items()]
    api = "/api/datasets/ann/set"
    info = json.dumps({"id": "ann/set", "sha": server.commit}).encode()
    server.serve(api, info)
    for revision in ("main", server.commit):
        server.serve(f"{api}/revision/{revision}", info)
        server.serve(f"{api}/tree/{revision}", json.dumps(tree).encode())
        for name, data in files.items():
            server.serve(f"/datasets/ann/set/resolve/{revision}/{name}", data)


def read_from_hub(server, home, cases):
    """The real client libraries against a mock Hub, in a process of their own as they read settings once."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
        "HF_ENDPOINT": server.address,
        "HF_HOME": str(home),
        "HF_TOKEN": "made-up",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    command = [sys.executable, "-c", READ_FROM_HUB, json.dumps(cases)]
    return list(map(json.loads, subprocess.check_output(command, env=environment).splitlines()))


def test_a_parquet_stream_from_the_hub_is_downloaded_about_once_from_one_commit(server, servers, tmp_path):
    content, texts = parquet_file(200)
    serve_data_set(server, {"a.parquet": content})
    storage = servers()
    address = f"/datasets/ann/set/resolve/{server.commit}/a.parquet"
    server.redirects[address] = storage.serve("/blob", content)
    server.errors = [503] * 2
    assert read_from_hub(server, tmp_path, [("hf://datasets/ann/set/*.parquet", {}, None)]) == [texts]
    assert len(content) / 2 < storage.sent < 1.2 * len(content) and server.sent < 10_000
    assert sum(path.startswith("/api/") for _, path, _ in server.requests) <= 2 + 3
    assert server.requests[-1][2]["authorization"] == "Bearer made-up"
    assert not any("Authorization" in headers for _, _, headers in storage.requests)


def test_hub_data_sets(server, tmp_path):
    files = {f"{name}.jsonl": json.dumps({"text": name}).encode() for name in ("en-train", "en-test", "fr-train")}
    serve_data_set(server, files | {"README.md": CARD})
    source = "hf://datasets/ann/set"
    downloads = str(tmp_path / "downloads")
    cases = [
        (source, {"config": "fr"}, downloads),
        (source, {"config": "en", "split": "test"}, None),
        (f"{source}/*-train.jsonl", {}, downloads),
        (source, {}, None),
        (source, {"config": "fr", "split": "test"}, None),
    ]
    results = read_from_hub(server, tmp_path / "home", cases)
    assert results[:3] == [["fr-train"], ["en-test"], ["en-train", "fr-train"]]
    assert "--data.config" in results[3]
    assert "--data.split: train" in results[4]
