import re
import shutil
import textwrap

import pytest
import torch
from support import ROOT, TINY, TINY_OPTIONS, assert_same_run, metrics, sentences, train_here, write_lines

import lmkiln

MODEL = """
import pathlib

import torch
from transformers import Qwen3ForCausalLM

pathlib.Path("imported").touch()


class Tempered(Qwen3ForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.sharpness = torch.nn.Parameter(torch.zeros(1))

    def forward(self, input_ids, **inputs):
        output = super().forward(input_ids, **inputs)
        output.logits = output.logits * self.sharpness.exp()
        return output
"""


def write_code(kiln, name, code):
    (path := kiln.folder / name).parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(code), encoding="utf-8")


def test_an_own_model_trains_resumes_exactly_and_runs_only_when_named(kiln, text):
    from safetensors.torch import load_file

    write_code(kiln, "my.py", MODEL)
    command = [
        "train",
        "causal",
        text,
        *TINY,
        "--model.arch",
        "my.py:Tempered",
        "--budget",
        "8steps",
        "--checkpoint-every",
        "2steps",
    ]
    kiln(*command, "--out", "whole")
    kiln(*command, "--out", "run", status=143, fault="at_step([3], lambda _: kill('SIGTERM'))")
    shutil.copytree(kiln.folder / "run", kiln.folder / "theirs")
    kiln("resume", "run")
    assert_same_run(kiln.folder / "run", kiln.folder / "whole")
    assert load_file(kiln.folder / "run/model/model.safetensors")["sharpness"].item() != 0

    (kiln.folder / "imported").unlink()
    for unasked in (
        ["resume", "theirs"],
        ["generate", "run", "--prompt", "The"],
        ["train", "--config", "theirs/run.toml"],
    ):
        assert "--code my.py" in kiln.refusal(*unasked)
    assert not (kiln.folder / "imported").exists()
    assert kiln("generate", "run", "--prompt", "The", "--code", "my.py", "--max-new-tokens", "3").stdout.startswith(
        "The"
    )
    assert str(kiln.folder) not in "".join(
        x.read_text(encoding="utf-8") for x in (kiln.folder / "run/model").glob("*.[jm]*[nd]")
    )


def test_an_error_in_a_users_module_shows_their_own_traceback_once(kiln, text):
    code = """
        import lmkiln

        class Broken(lmkiln.Task):
            def rows(self, blocks, keys, length):
                return {}["absent"]
    """
    write_code(kiln, "mine/tasks.py", code)
    told = kiln("train", "mine.tasks:Broken", text, *TINY, "--budget", "2steps", status=1).stderr
    assert re.search(r'Traceback.*\n  File ".*tasks.py", line 6, in rows\n', told) and "KeyError: 'absent'" in told
    assert "Restarting" not in told and "lmkiln/runtime" not in told
    write_code(kiln, "bad.py", "def (")
    assert "SyntaxError" in kiln("train", "bad.py:Task", text, status=1).stderr
    assert "Did you mean Broken" in kiln.refusal("train", "mine/tasks.py:Brocken", text)
    assert "no file absent.py" in kiln.refusal("train", "absent.py:Task", text)
    assert "no module absent" in kiln.refusal("train", "absent:Task", text)


def test_a_class_from_a_notebook_trains_inline_with_its_own_loss_and_metric(tmp_path, text):
    class Doubled(lmkiln.Task):
        def rows(self, blocks, keys, length):
            return lmkiln.Batch.of([ids[:-1] for ids in blocks], [ids[1:] for ids in blocks])

        def loss(self, model, batch):
            return 2 * super().loss(model, batch)

        def metrics(self, model):
            return {"layers": model.config.num_hidden_layers}

    summary = lmkiln.train(Doubled, text, **TINY_OPTIONS, tokenizer="bytes", budget="3steps", out=tmp_path / "run")
    assert metrics(tmp_path / "run")[0]["loss"] == pytest.approx(2 * torch.tensor(257.0).log().item())
    assert summary["valid_layers"] == 1 and (tmp_path / "run/report.html").exists()

    class Overlong(lmkiln.Task):
        def rows(self, blocks, keys, length):
            return lmkiln.Batch.of(blocks, blocks)

    with pytest.raises(lmkiln.InputError, match="added_tokens"):
        lmkiln.train(Overlong, text, **TINY_OPTIONS, budget="3steps", out=tmp_path / "other")


def test_the_example_moves_the_middle_last_and_is_the_one_in_the_docs(tmp_path, text):
    from transformers import AutoTokenizer

    example = ROOT / "examples/fill_in_the_middle.py"
    valid = write_lines(tmp_path / "valid.txt", sentences(9, seed=99))
    run = train_here(
        f"{example}:FillInTheMiddle", text, **TINY_OPTIONS, valid=valid, budget="6steps", out=tmp_path / "run"
    )
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    rows = [
        tokenizer.decode([row["input_ids"][0], *(x for x in row["labels"] if x >= 0)]) for row in lmkiln.batches(run)
    ]
    moved = [
        re.fullmatch(r"<\|prefix\|>(.*)<\|suffix\|>(.*)<\|middle\|>(.*)<\|endoftext\|>", row, re.S) for row in rows
    ]
    restored = [each[1] + each[3] + each[2] for each in moved if each]
    assert 4 < len(restored) < len(rows) - 4
    assert all(
        each.replace("<|endoftext|>", "") in text.read_text(encoding="utf-8") for each in restored if "<|" not in each
    )
    code = example.read_text(encoding="utf-8").split('"""\n\n')[1]
    assert code in (ROOT / "docs/own-code.md").read_text(encoding="utf-8")
