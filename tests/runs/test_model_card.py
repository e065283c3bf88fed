import re
import shlex
import shutil

from support import TINY_OPTIONS, train_here, weights

from lmkiln.cli import main
from lmkiln.runs.model_card import _bare


def test_the_card_tells_all_and_its_command_gives_the_same_weights(tmp_path, text, monkeypatch):
    data = shutil.copy(text, tmp_path / "my `book`; $(x).txt")
    options = {
        "budget": "3steps",
        "seed": 4,
        "data.shuffle": False,
        "model.set": {"rope_theta": 500.0},
        "device": "cpu",
    }
    run = train_here("causal", data, **TINY_OPTIONS, **options, out=tmp_path / "first")
    card = (run / "model/README.md").read_text(encoding="utf-8")
    for fact in ("Task | causal", r"Data | my \`book\`", "Budget | 3steps", "Hardware | ", "Validation loss | "):
        assert f"| {fact}" in card
    assert str(tmp_path) not in card
    monkeypatch.chdir(tmp_path)
    command = shlex.split(re.search(r"```sh\nlmkiln (.*)\n```", card)[1])
    assert main([*command, "--out", "second", "--launcher", "inline"]) == 0
    assert weights(tmp_path / "second") == weights(run)


def test_no_credential_or_folder_is_shown():
    places = {
        "https://me:secret@example.org/private/a.txt?token=secret#x": "a.txt",
        "s3://key:secret@bucket": "bucket",
        "hi=/home/me/train.txt": "hi=train.txt",
        r"C:\Users\me\books": "books",
        "facebook/bart-base": "facebook/bart-base",
    }
    assert {place: _bare(place) for place in places} == places
