"""Uploads through the real client, to a mock of the Hub on this machine."""

import base64
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import ModelCard
from support import read_json, weights


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        name = self.path.partition("?")[0].removeprefix("/api/models/")
        if not (repo := self.server.repos.get(name)):
            return self.answer(404, {"error": "Not found"}, {"X-Error-Code": "RepoNotFound"})
        card = ModelCard(repo["files"].get("README.md", b"").decode()).data.to_dict()
        siblings = [{"rfilename": each} for each in repo["files"]]
        facts = {"id": name, "private": repo["private"], "siblings": siblings, "sha": "a" * 40}
        return self.answer(200, facts | {"tags": card.get("tags", []), "cardData": card})

    def do_PUT(self):
        self.server.large[self.path.rpartition("/")[2]] = self.content()
        self.answer(200, {})

    def do_POST(self):
        hub = self.server
        lines = [json.loads(line) for line in self.content().splitlines()]
        if self.path == "/api/validate-yaml":
            return self.answer(200, {})
        if self.headers["Authorization"] != "Bearer hf_write":
            return self.answer(403, {"error": "No"})
        if self.path == "/api/repos/create":
            name = f"{lines[0]['organization']}/{lines[0]['name']}"
            is_private = lines[0].get("private") or lines[0].get("visibility") == "private"
            hub.repos.setdefault(name, {"private": is_private, "files": {}})
            return self.answer(200, {"url": f"{hub.address}/{name}"})
        if "/preupload/" in self.path:
            modes = {x["path"]: "lfs" if x["path"].endswith("safetensors") else "regular" for x in lines[0]["files"]}
            files = [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]
            return self.answer(200, {"files": files})
        if self.path.endswith("objects/batch"):
            wanted = [x | {"actions": {"upload": {"href": f"{hub.address}/{x['oid']}"}}} for x in lines[0]["objects"]]
            return self.answer(200, {"transfer": "basic", "objects": wanted})
        name = re.fullmatch(r"/api/models/(.+)/commit/main", self.path)[1]
        files = hub.repos[name]["files"]
        for line in lines[1:]:
            file = line["value"]
            if line["key"] == "deletedFile":
                del files[file["path"]]
            else:
                files[file["path"]] = hub.large[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
        return self.answer(200, {"commitOid": "b" * 40, "commitUrl": f"{hub.address}/{name}/commit/{'b' * 40}"})

    def content(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def answer(self, status, value, headers=None):
        body = json.dumps(value).encode()
        self.send_response(status)
        for name, each in {"Content-Length": len(body), "Content-Type": "application/json", **(headers or {})}.items():
            self.send_header(name, each)
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def hub(kiln):
    hub = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    hub.address = f"http://127.0.0.1:{hub.server_port}"
    hub.large = {}
    hub.repos = {"org/base": {"private": False, "files": {"README.md": b"---\nlicense: mit\nlanguage: [en]\n---\n"}}}
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    settings = {"HF_ENDPOINT": hub.address, "HF_HOME": str(kiln.folder / "home"), "HF_TOKEN": "hf_write"}
    kiln.environment |= settings | {"HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    yield hub
    hub.shutdown()


def test_a_model_goes_up_whole_and_private_with_its_cards_metadata(kiln, hub, classifier):
    folder = shutil.copytree(classifier / "model", kiln.folder / "model")
    text = (folder / "README.md").read_bytes().replace(b"---\n", b"---\nbase_model: org/base\n", 1)
    (folder / "README.md").write_bytes(text)
    (folder / ".env").write_text("SECRET=1")
    assert "which is private" in kiln("export", "model", "--to", "hub", "--out", "org/mine").stdout
    repo = hub.repos["org/mine"]
    assert repo["private"] and repo["files"]["model.safetensors"] == weights(classifier)
    assert sorted(repo["files"]) == sorted(path.name for path in folder.glob("[!.]*"))
    card = ModelCard(repo["files"]["README.md"].decode())
    assert (card.data.base_model, card.data.license, card.data.language) == ("org/base", "mit", ["en"])
    scores = {each.metric_type: each.metric_value for each in card.data.eval_results}
    assert scores["accuracy"] == pytest.approx(read_json(classifier / "summary.json")["valid_accuracy"], abs=1e-4)
    assert 'model="org/mine"' in card.text and (folder / "README.md").read_bytes() == text

    repo["files"] |= {"model.safetensors.index.json": b"{}", "NOTES.md": b"Mine"}
    kiln("export", "model", "--to", "hub", "--out", "org/mine", "--license", "apache-2.0", "--language", "de,fr")
    assert "NOTES.md" in repo["files"] and "model.safetensors.index.json" not in repo["files"]
    card = ModelCard(repo["files"]["README.md"].decode())
    assert (card.data.license, card.data.language) == ("apache-2.0", ["de", "fr"])


def test_nothing_is_exposed_or_replaced_unasked(kiln, hub, translator):
    upload = ["export", translator, "--to", "hub", "--out"]
    assert "is public" in kiln.refusal(*upload, "org/base")
    assert "didn't upload" in kiln.refusal(*upload, "org/base", "--public")
    assert "OWNER/NAME" in kiln.refusal(*upload, "mine")
    assert "hf auth login" in kiln.refusal(*upload, "org/mine", HF_TOKEN="")
    assert "Check the owner and the token" in kiln.refusal(*upload, "org/mine", HF_TOKEN="hf_read")
    assert list(hub.repos) == ["org/base"] and list(hub.repos["org/base"]["files"]) == ["README.md"]
    assert "names no license" in kiln(*upload, "org/mine", "--public").stderr
    assert not hub.repos["org/mine"]["private"]
    assert ModelCard(hub.repos["org/mine"]["files"]["README.md"].decode()).data.language == ["en", "de", "fr"]
