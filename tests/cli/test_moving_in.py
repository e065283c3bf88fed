import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

import lmkiln
from lmkiln.cli import main
from lmkiln.cli.catalog import COMMANDS
from lmkiln.cli.flags import flags_of
from lmkiln.config.foreign_options import _ANSWERS


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--max-sentences", "--batch-tokens"),
        ("--per_device_train_batch_size=8", "--batch-tokens"),
        ("--block_size", "--data.length"),
        ("--update-freq", "--micro-batch-tokens"),
        ("--model_name_or_path", "--base"),
    ],
)
def test_another_trainers_option_names_ours(capsys, theirs, ours):
    assert main(["train", "causal", "books", theirs]) == 2 and ours in capsys.readouterr().err
    with pytest.raises(lmkiln.InputError, match=ours):
        lmkiln.train("causal", "books", **{theirs.strip("-").partition("=")[0]: 8})


def test_every_option_that_advice_or_the_docs_give_lmkiln_exists():
    known = {word for command in COMMANDS.values() for flag in flags_of(command) for word in flag.spellings}
    known.add("--completion")
    pages = "".join(page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    commands = re.findall(r"(?:^|`)lmkiln ((?:[^`\n]|(?<=\\)\n)*)", pages, re.M)
    assert set(re.findall(r"--[a-z][a-z.-]*[a-z]", " ".join([*_ANSWERS, *commands]))) <= known


def test_the_reference_page_has_every_public_name():
    page = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    assert [name for name in lmkiln.__all__ if f"`{name}" not in page or not getattr(lmkiln, name)] == []
    assert set(COMMANDS) <= set(lmkiln.__all__)
    assert Path(lmkiln.__file__).with_name("py.typed").exists()


@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("tr", "train"),
        ("train s", "seq2seq simplify"),
        ("export m --to ''", "gguf ctranslate2 onnx hub"),
    ],
)
def test_bash_completes(typed, offered):
    script = f"""
        lmkiln() {{ "{sys.executable}" -m lmkiln "$@"; }}
        eval "$(lmkiln --completion bash)"
        COMP_WORDS=(lmkiln {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _lmkiln; echo "${{COMPREPLY[@]}}"
    """
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout.strip() == offered
