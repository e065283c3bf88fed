"""Only what lmkiln wrote is deleted or replaced, and a kill at any point of a swap leaves a whole folder."""

import ast
import json
import os
import shutil
import sys

import pytest
from support import ROOT, posix_only, write_lines

from lmkiln.util.errors import InputError
from lmkiln.util.files import finish_publishing, published, remove, written

OLD = {"config.json": "same", "weights": "old", "README.md": "old card", "obsolete": "old", "deep/file": "old"}
NEW = {"config.json": "same", "weights": "new", "README.md": "new card", "added": "new", "deep/file": "new"}
USERS = {"LICENSE": "mine", ".git/HEAD": "mine", "deep/notes": "mine"}


def fill(folder, files):
    for name, text in files.items():
        write_lines(folder / name, [text])


def publish(folder, files):
    notices = []
    with published(folder, notices.append) as staging:
        fill(staging, files)
    return notices


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lmkiln-files.json")
    return {path.relative_to(folder).as_posix(): path.read_text(encoding="utf-8").strip() for path in files}


def test_no_other_module_removes_replaces_or_renames_a_file():
    methods = {"unlink", "rmdir", "rmtree", "rename", "renames", "removedirs", "move", "copytree"}
    found = []
    for file in (ROOT / "src/lmkiln").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
                # Path.replace takes one argument, and str.replace two.
                replaces = node.func.attr == "replace" and len(node.args) == 1 and not node.keywords
                if node.func.attr in methods or replaces or ast.unparse(node.func) in ("os.remove", "os.replace"):
                    found.append(file.relative_to(ROOT / "src/lmkiln").as_posix())
    assert set(found) == {"util/files/atomic.py"}


def test_publishing_again_keeps_the_users_files_and_their_edits(tmp_path):
    publish(tmp_path / "model", OLD)
    fill(tmp_path / "model", USERS | {"README.md": "my card", "obsolete": "edited", "added": "mine too"})
    notices = publish(tmp_path / "model", NEW)
    kept = {"README.md.saved": "my card", "obsolete": "edited", "added.saved": "mine too"}
    assert contents(tmp_path / "model") == NEW | USERS | kept
    assert len(notices) == 2 and "README.md.saved" in notices[0]
    assert publish(tmp_path / "model", NEW | {"weights": "newer"}) == []


def killed_at(point, action):
    """Runs `action` in a process that dies before its `point`th change to the disk. False if it ended first."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, 9)
        return status == 9
    changes = []

    def count(event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_write or (event.startswith(("os.", "shutil.")) and event not in ("os.scandir", "os.listdir")):
            changes.append(event)
        if len(changes) > point:
            os._exit(9)

    try:
        sys.addaudithook(count)
        action()
        os._exit(0)
    finally:
        os._exit(1)


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_at_every_point_of_a_swap_leaves_the_old_files_or_the_new(tmp_path):
    publish(tmp_path / "before", OLD)
    fill(tmp_path / "before", USERS | {"README.md": "my card"})
    model = tmp_path / "run" / "model"
    outcomes = []
    for point in range(1000):
        shutil.rmtree(model.parent, ignore_errors=True)
        shutil.copytree(tmp_path / "before", model)
        if not killed_at(point, lambda: publish(model, NEW)):
            break
        found = contents(model)
        assert USERS.items() <= found.items() and "my card" in found.values()
        assert found["config.json"] == "same" and found["weights"] in ("old", "new")
        finish_publishing(model)
        found = contents(model)
        outcomes.append(found["weights"])
        assert (OLD | {"README.md": "my card"} if found["weights"] == "old" else NEW).items() <= found.items()
        publish(model, NEW)
        assert {name for name in contents(model) if ".saved" not in name} == {*NEW, *USERS}
        assert os.listdir(model.parent) == ["model"]  # noqa: PTH208
    assert outcomes == sorted(outcomes, reverse=True) and min(outcomes.count("old"), outcomes.count("new")) > 5


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_in_the_first_publishing_leaves_all_or_nothing_and_no_litter_later(tmp_path):
    point = 0
    while killed_at(point, lambda: publish(tmp_path / "export", NEW)):
        assert contents(tmp_path / "export") in ({}, NEW)
        shutil.rmtree(tmp_path / "export", ignore_errors=True)
        point += 1
    assert point > 5 and [path.name for path in tmp_path.iterdir()] == ["export"]


@posix_only
def test_a_record_in_someone_elses_folder_reaches_nothing_outside_it(tmp_path):
    fill(tmp_path, {"home/profile": "mine", "model/x": "theirs", "model/.lmkiln-incoming/link/profile": "theirs"})
    (tmp_path / "model/link").symlink_to(tmp_path / "home")
    record = {"link/profile": "", "../x": "", str(tmp_path / "home/profile"): ""}
    write_lines(tmp_path / "model/.lmkiln-incoming/.lmkiln-files.json", [json.dumps(record)])
    finish_publishing(tmp_path / "model")
    assert contents(tmp_path / "home") == {"profile": "mine"} and not (tmp_path / "x").exists()


def test_a_usual_name_is_no_proof(tmp_path):
    names = ["run.toml", "plan.json", "model/config.json", "checkpoints/step-1/state.json", "data/tokens/about.json"]
    names += [".staging-area/file", ".owner", ".lock", "kernels/mine.so", "downloads/me@host", "demo/python-3.12.txt"]
    fill(tmp_path, dict.fromkeys(names, "mine"))
    remove(tmp_path)
    assert sorted(contents(tmp_path)) == sorted(names)


@posix_only
def test_an_output_follows_a_link_and_keeps_its_mode(tmp_path):
    private = write_lines(tmp_path / "elsewhere/private.txt", ["old"])
    private.chmod(0o600)
    (tmp_path / "link.txt").symlink_to(private)
    with written(tmp_path / "link.txt") as file:
        file.write(b"new")
        assert os.fstat(file.fileno()).st_mode & 0o777 == 0o600 and private.read_bytes() == b"old\n"
    assert (tmp_path / "link.txt").is_symlink() and private.read_bytes() == b"new"
    assert private.stat().st_mode & 0o777 == 0o600


@posix_only
def test_an_input_is_never_the_output_under_any_name(tmp_path):
    source = write_lines(tmp_path / "source.txt", ["mine"])
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    with source.open("rb") as redirected:
        for output, read in (("soft", source), ("hard", source), ("source.txt", redirected.fileno())):
            with pytest.raises(InputError, match="is also an input"), written(tmp_path / output, [read]):
                pass
    assert source.read_bytes() == b"mine\n"
