import json
import re
import socket
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from lmkiln.config.options import ReadOptions
from lmkiln.data.reading import blocks, find_files, read_pieces, rows, text_files
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter


class Reader:
    """Writes files into a folder and reads them back through the public interface."""

    def __init__(self, folder):
        self.folder = folder
        self.events = []

    @property
    def reporter(self):
        return Reporter(self.events.append)

    @property
    def notices(self):
        return " ".join(event["text"] for event in self.events if event["kind"] == "notice")

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def find(self, *sources, downloads=None, **options):
        return find_files(list(map(str, sources)), ReadOptions(**options), self.reporter, downloads=downloads)

    def pieces(self, source, start=None, downloads=None, **options):
        for file in self.find(source, downloads=downloads, **options).files:
            yield from read_pieces(file, ReadOptions(**options), self.reporter, start)

    def records(self, source, **options):
        """Whole records; a dropped one is its reason in angle brackets."""
        records = []
        parts = []
        for piece in self.pieces(source, **options):
            assert not (piece.dropped and (parts or piece.text or not piece.last))
            parts.append(f"<{piece.dropped}>" if piece.dropped else piece.text)
            if piece.last:
                records.append("".join(parts))
                parts = []
        assert not parts
        return records

    def read(self, name, content, **options):
        return self.records(self.write(name, content), **options)

    def refusal(self, source, **options):
        with pytest.raises(InputError) as caught:
            self.records(source, **options)
        return str(caught.value)

    def refuse(self, name, content, **options):
        return self.refusal(self.write(name, content), **options)

    def assert_resumes(self, source, **options):
        pieces = list(self.pieces(source, **options))
        for done, piece in enumerate(pieces, 1):
            start = json.loads(json.dumps(piece.cursor))
            assert list(self.pieces(source, start, **options)) == pieces[done:]


@pytest.fixture
def reader(tmp_path):
    return Reader(tmp_path)


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks of 62 bytes and pieces of 64 characters, so that short files meet every boundary."""
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 62)
    monkeypatch.setattr(text_files, "PIECE_CHARACTERS", 64)
    monkeypatch.setattr(rows, "PIECE_CHARACTERS", 64)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server = self.server
        self.close_connection = True
        server.requests.append((self.command, self.path, self.headers))
        content = server.files.get(unquote(urlsplit(self.path).path))
        if server.stalled:
            server.released.wait(5)
            return
        if time.monotonic() < server.busy_until:
            self.send_response(503)
            self.send_header("Retry-After", server.retry_after)
            self.end_headers()
            return
        if self.path in server.redirects:
            self.send_response(302)
            self.send_header("Location", server.redirects[self.path])
            self.end_headers()
            return
        if content is None or server.errors or (self.command == "HEAD" and not server.allows_head):
            self.send_response(server.errors.pop() if server.errors else 404 if content is None else 405)
            self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            return
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")) if server.ranges else None
        first, end = (int(asked[1]), int(asked[2] or len(content)) + 1) if asked else (0, len(content))
        body = content[first:end]
        self.send_response(206 if asked else 200)
        if asked:
            self.send_header("Content-Range", f"bytes {first}-{first + len(body) - 1}/{len(content)}")
        if server.chunked:
            self.send_header("Transfer-Encoding", "chunked")
            body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
        else:
            self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{zlib.crc32(content)}"')
        self.send_header("X-Repo-Commit", server.commit)
        self.end_headers()
        if self.command == "GET":
            body = body[: server.drops.pop(0)] if server.drops else body
            # With a small buffer, bytes that the client never reads are not counted as sent.
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 17)
            for start in range(0, len(body), 1 << 16):
                server.sent += self.wfile.write(body[start : start + (1 << 16)])


class Server(ThreadingHTTPServer):
    commit = "a" * 40
    ranges = allows_head = True
    chunked = stalled = False
    busy_until = 0
    retry_after = "0"
    sent = 0

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.redirects = {}
        self.requests = []
        self.drops = []  # after how many bytes each of the next responses is cut off
        self.errors = []  # statuses to answer with first
        self.released = threading.Event()

    def handle_error(self, request, client_address):
        """Clients hang up once they have what they need."""

    def serve(self, path, content):
        self.files[path] = content
        return self.address + path

    @property
    def gets(self):
        return [headers.get("Range") for method, _, headers in self.requests if method == "GET"]

    def stop(self):
        self.released.set()
        self.shutdown()
        self.server_close()


class Clock:
    """Stands in for the time module, so that minutes of waiting take none."""

    def __init__(self):
        self.now = 0.0
        self.on_sleep = lambda: None

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        self.on_sleep()


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr("lmkiln.data.reading.outages.time", clock := Clock())
    return clock


@pytest.fixture
def servers(monkeypatch, clock):
    """`servers()` starts one more."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    started = []

    def start():
        started.append(Server())
        threading.Thread(target=started[-1].serve_forever, args=(0.01,), daemon=True).start()
        return started[-1]

    yield start
    for server in started:
        server.stop()


@pytest.fixture
def server(servers):
    return servers()
