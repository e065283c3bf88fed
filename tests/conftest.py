import json
import os
import shutil
from contextlib import suppress

import filelock
import psutil
import pytest

pytest.register_assert_rewrite("servers", "support")

from support import (  # noqa: E402
    ANIMALS,
    CLASSIFY,
    ENCODER,
    REFERENCE,
    ROOT,
    TRANSLATOR,
    Kiln,
    reviews,
    sentences,
    train_here,
    write_lines,
    write_pairs,
)

# Tests run side by side, and threads that wait for a busy core are many times slower than one.
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """Returns a folder that is the same for all of xdist's processes."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def shared_cache(shared_folder):
    os.environ["LMKILN_CACHE"] = str(shared_folder / "cache")
    return shared_folder / "cache"


@pytest.fixture
def kiln(tmp_path, shared_cache):
    kiln = Kiln(tmp_path, shared_cache)
    yield kiln
    for process in kiln.started:
        with suppress(psutil.Error):
            process.kill()


@pytest.fixture(scope="session")
def made_once(shared_folder, shared_cache):
    """`made_once(name, make)` is a folder that `make(kiln)` has filled. Tests must not change it."""

    def folder_of(name, make):
        folder = shared_folder / name
        with filelock.FileLock(shared_folder / f"{name}.lock"):
            if not (folder / ".made").exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                make(Kiln(folder, shared_cache))
                (folder / ".made").touch()
        return folder

    return folder_of


@pytest.fixture(scope="session")
def text(made_once):
    return made_once("text", lambda kiln: write_lines(kiln.folder / "text.txt", sentences(300))) / "text.txt"


@pytest.fixture(scope="session")
def reference_command(text):
    return ["train", "causal", text, *REFERENCE, "--device", "cpu", "--out", "run"]


@pytest.fixture(scope="session")
def reference(made_once, reference_command):
    """Returns the folder of an undisturbed run."""
    return made_once("reference", lambda kiln: kiln(*reference_command)) / "run"


@pytest.fixture(scope="session")
def encoder(made_once, text):
    return made_once("encoder", lambda kiln: kiln.here("train", "masked", text, *ENCODER)) / "run"


@pytest.fixture(scope="session")
def classifier(made_once, encoder):
    def make(kiln):
        write_lines(kiln.folder / "train.csv", reviews(400))
        kiln.here("train", "classify", "train.csv", "--base", encoder, *CLASSIFY)

    return made_once("classifier", make) / "run"


@pytest.fixture(scope="session")
def translator(made_once):
    def make(kiln):
        write_pairs(kiln.folder, "train", 600)
        kiln.here("train", "seq2seq", *TRANSLATOR)

    return made_once("translator", make) / "run"


@pytest.fixture(scope="session")
def chatter(made_once):
    """Returns the run of a chat model that answers "Say cat" with "The cat.", and "Again" with its last reply."""

    def make(kiln):
        turns = [(f"Say {x}", f"The {x}.", "Again", f"The {x}.") for x in ANIMALS] * 5
        rows = [[{"from": ("human", "gpt")[n % 2], "value": x} for n, x in enumerate(each)] for each in turns]
        data = write_lines(kiln.folder / "chats.jsonl", [json.dumps({"conversations": row}) for row in rows])
        train_here("chat", data, model={"width": 64}, batch_tokens=256, budget="200steps", out=kiln.folder / "run")

    return made_once("chatter", make) / "run"


@pytest.fixture
def copied_run(reference, tmp_path):
    return shutil.copytree(reference, tmp_path / "run")


@pytest.fixture
def public_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is absent")
    return folder


@pytest.fixture(scope="session")
def published():
    """`published(name)` is that name, once the Hub has shown that it can be reached."""

    def reachable(name):
        import huggingface_hub

        try:
            huggingface_hub.hf_hub_download(name, "config.json", etag_timeout=10)
        except Exception as error:
            pytest.skip(f"{name} can't be downloaded: {type(error).__name__}")
        return name

    return reachable


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def serve(kiln, monkeypatch):
    """`serve(model, *options)` starts a server, which must end cleanly when the test does."""
    from servers import Server

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    servers = []

    def start(model, *options, key=None):
        environment = {"LMKILN_API_KEY": key} if key else {}
        servers.append(Server(kiln.start("serve", model, "--port", "0", *options, **environment), key))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()
