"""Models and tokenizers from the Hub: the real client, against a loopback mock that counts requests."""

import hashlib
import json
import re
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants
from safetensors.torch import load, save
from support import metrics, read_json, weights

import lmkiln
from lmkiln.data.cache.entries import cached
from lmkiln.data.tokenizers.factory import named_tokenizer
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.util.events import Reporter

FIRST = "a" * 40
SECOND = "b" * 40
SHARDS = ["model-1-of-2.safetensors", "model-2-of-2.safetensors"]
OTHER_FORMATS = ["pytorch_model.bin", "tf_model.h5", "consolidated.safetensors", "onnx/config.json", "onnx/model.onnx"]
SHORT = ["--data.length", "32", "--batch-tokens", "128", "--device", "cpu", "--json"]
LORA = ["--base", "ann/tiny", "--lora.rank", "2", *SHORT]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path))
        listing = re.fullmatch(r"/api/models/ann/tiny/revision/(.+)", path)
        asked = listing or re.fullmatch(r"/ann/tiny/resolve/([^/]+)/(.+)", path)
        commit = asked and hub.branches.get(asked[1], asked[1])
        if hub.is_down:
            self.answer(400)
        elif not asked:
            self.answer(404, {"X-Error-Code": "RepoNotFound"})
        elif commit not in hub.commits:
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif listing:
            siblings = [{"rfilename": name} for name in hub.commits[commit]]
            self.answer(200, {}, json.dumps({"id": "ann/tiny", "sha": commit, "siblings": siblings}).encode())
        elif hub.is_gated:
            self.answer(403, {"X-Error-Code": "GatedRepo"})
        else:
            body = hub.commits[commit][asked[2]]
            headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
            self.answer(200, headers, body, hub.seconds_for_last_shard if asked[2] == SHARDS[-1] else 0)

    def answer(self, status, headers=None, body=b"", seconds=0):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        for part in range(20 if self.command == "GET" else 0):
            time.sleep(seconds / 20)
            self.wfile.write(body[len(body) * part // 20 : len(body) * (part + 1) // 20])


class Hub(ThreadingHTTPServer):
    is_gated = False
    is_down = False
    seconds_for_last_shard = 0

    def __init__(self, model):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.branches = {"main": FIRST, "v2": SECOND}
        files = {path.name: path.read_bytes() for path in model.iterdir()} | dict.fromkeys(OTHER_FORMATS, b"unused")
        tensors = load(files.pop("model.safetensors"))
        places = {name: SHARDS[number % 2] for number, name in enumerate(sorted(tensors))}
        index = {"model.safetensors.index.json": json.dumps({"metadata": {}, "weight_map": places}).encode()}
        shards = {shard: save({name: x for name, x in tensors.items() if places[name] == shard}) for shard in SHARDS}
        # The second commit has other weights, in one file, and a tokenizer with two ids swapped.
        tokenizer = json.loads(files["tokenizer.json"])
        ids = tokenizer["model"]["vocab"]
        ids["e"], ids["o"] = ids["o"], ids["e"]
        changed = {
            "model.safetensors": save({name: -x for name, x in tensors.items()}),
            "tokenizer.json": json.dumps(tokenizer).encode(),
        }
        self.commits = {FIRST: files | index | shards, SECOND: files | changed}

    @property
    def downloads(self):
        return [path.split("/", 5)[-1] for method, path in self.requests if method == "GET" and "/resolve/" in path]


@pytest.fixture
def hub(reference, kiln, monkeypatch):
    """With empty caches, for commands in this process and in their own."""
    hub = Hub(reference / "model")
    home = kiln.folder / "home"
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("LMKILN_CACHE", str(kiln.use_own_cache()))
    settings = {
        "ENDPOINT": hub.address,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    kiln.environment = {name: value for name, value in kiln.environment.items() if not name.startswith("HF_")}
    kiln.environment |= {"HF_ENDPOINT": hub.address, "HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"}
    yield hub
    hub.shutdown()
    hub.server_close()


def test_a_slow_download_is_made_once_and_is_neither_a_stall_nor_training_time(kiln, hub, text):
    hub.seconds_for_last_shard = 5
    small_chunks = """
        @around("huggingface_hub.file_download:http_get")
        def _(original, *arguments, **named):
            sys.modules["huggingface_hub.constants"].DOWNLOAD_CHUNK_SIZE = 1000
            return original(*arguments, **named)

        before("lmkiln.util.clock:AwakeClock.__init__", lambda: Path("clock started").touch())
    """
    options = ["--base", "ann/tiny", *SHORT, "--budget", "2steps", "--processes", "2", "--stall-timeout", "4s"]
    told = kiln("train", "causal", text, *options, "--out", "run", fault=small_chunks).stderr
    assert f"[downloading ann/tiny: {SHARDS[1]}]" in told and "stalled" not in told
    needed = hub.commits[FIRST].keys() - {"README.md", *OTHER_FORMATS}
    assert sorted(hub.downloads) == sorted(needed)
    last_shard = next(kiln.folder.glob(f"home/hub/*/snapshots/*/{SHARDS[1]}"))
    assert last_shard.stat().st_mtime < (kiln.folder / "clock started").stat().st_mtime


def test_a_run_keeps_its_commit_and_asks_nothing_once_it_is_cached(kiln, hub, text):
    kiln.here("prepare", "causal", text, *LORA)
    hub.requests.clear()
    kiln.here("train", "causal", text, *LORA, "--budget", "2steps", "--out", "run")
    assert lmkiln.generate("ann/tiny", "The", max_new_tokens=1).startswith("The")
    assert not hub.requests
    saved = {path.name: path.read_bytes() for path in (kiln.folder / "run/model").glob("*.*")}
    adapter = read_json(kiln.folder / "run/model/adapter/adapter_config.json")
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("ann/tiny", FIRST)
    assert f"--base ann/tiny@{FIRST}".encode() in saved["README.md"]
    assert not any(b"snapshots" in content for content in saved.values())

    shutil.copytree(kiln.folder / "run", kiln.folder / "moved")
    shutil.rmtree(kiln.folder / "cache")  # As on a node with a cache of its own.
    kiln.here("resume", "run", "--budget", "4steps")
    assert not hub.requests

    hub.branches["main"] = SECOND
    shutil.rmtree(kiln.folder / "home")
    kiln.here("resume", "moved", "--budget", "4steps")
    assert weights(kiln.folder / "moved") == weights(kiln.folder / "run")


@pytest.mark.parametrize("is_down", [False, True])
def test_a_run_that_recorded_no_commit_goes_on_with_the_copy_it_loaded(kiln, hub, text, is_down):
    kiln.here("train", "causal", text, *LORA, "--budget", "2steps", "--out", "run")
    (kiln.folder / "run/hub.json").unlink()
    lmkiln.cache("clear")
    hub.branches["main"] = SECOND
    hub.is_down = is_down
    kiln.here("resume", "run", "--budget", "3steps")
    assert metrics(kiln.folder / "run")[-1]["step"] == 3
    assert read_json(kiln.folder / "run/hub.json")["base"]["commit"] == FIRST


def test_a_revision_picks_the_weights_and_clearing_a_name_asks_again(hub, reference, text):
    def loss(model):
        return lmkiln.evaluate(model, text, data={"length": 32}, device="cpu")["loss"]

    assert loss("ann/tiny") == loss(f"ann/tiny@{FIRST}") == loss(reference) != loss("ann/tiny@v2")
    hub.branches["main"] = SECOND
    assert loss("ann/tiny") == loss(reference)
    lmkiln.cache("clear", "ann--tiny@main")
    assert loss("ann/tiny") == loss("ann/tiny@v2")


def test_a_tokenizer_has_a_revision_and_needs_no_weights(kiln, hub, text):
    options = ["--tokenizer", "ann/tiny@v2", "--model.layers", "1", "--model.width", "32", *SHORT]
    kiln.here("train", "causal", text, *options, "--budget", "1steps", "--out", "run")
    ours = TextTokenizer(kiln.folder / "run/model")
    first = named_tokenizer("ann/tiny", Reporter())
    assert ours.token_id("e") == first.token_id("o")
    assert read_json(kiln.folder / "run/hub.json")["tokenizer"]["commit"] == SECOND
    assert all(name.endswith(".json") for name in hub.downloads)


def test_a_tokenizer_that_was_cached_by_its_bare_name_still_works_offline(hub, reference):
    tokenizer = TextTokenizer(reference / "tokenizer")
    cached("tokenizer", ["named", "ann/tiny", "decoder"], "", lambda to: tokenizer.copy_to(to) or {}, Reporter())
    hub.is_down = True
    assert named_tokenizer("ann/tiny", Reporter()).name == tokenizer.name


@pytest.mark.parametrize(
    ("state", "task", "base", "told"),
    [
        ("is_gated", "causal", "ann/tiny", r"gated.*\nAsk for access at http://\S+/ann/tiny, .*hf auth login"),
        ("is_down", "causal", "ann/tiny", "could not be downloaded from the Hub"),
        (None, "causal", "ann/tinny", "no model ann/tinny, in a folder or on the Hub"),
        (None, "causal", "ann/tiny@v3", "no branch, tag or commit v3"),
        (None, "masked", "ann/tiny", "ann/tiny is a qwen3 decoder"),
    ],
)
def test_refusals_come_before_any_weights_are_downloaded(kiln, hub, text, state, task, base, told):
    if state:
        setattr(hub, state, True)
    assert re.search(told, kiln.here("train", task, text, "--base", base, *SHORT, "--out", "run", status=2).stderr)
    assert not set(SHARDS) & set(hub.downloads)
    assert not (kiln.folder / "run").exists()
