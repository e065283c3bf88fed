"""Mistakes are refused before any work, with the cause and the nearest right spelling."""

import pytest
from support import TINY, read_json, write_lines

from lmkiln.cli import main
from lmkiln.config.loader import build, read_config
from lmkiln.config.units import Duration, parse_duration
from lmkiln.tasks import AllOptions


@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("trian causal a.txt", "Did you mean train?"),
        ("train casual a.txt", "Did you mean causal?"),
        ("train causal a.txt --budgit 5s", "Did you mean --budget?"),
        ("train causal a.txt --layers 2", "Did you mean --model.layers?"),
        ("train causal a.txt --budget 10M", "has no unit"),
        ("train causal a.txt --budget 10", "has no unit"),
        ("train causal a.txt --budget 10stpes", "Did you mean 10steps?"),
        ("train causal a.txt --optimizer.name adam", "Did you mean adamw?"),
        ("train causal a.txt --config bad.toml", "Did you mean model.layers?"),
        ("train causal a.txt --config absent.toml", "Can't read the config file"),
        ("train causal a.txt --model.width 100 --model.heads 3", "The nearest width that does is 102"),
        ("train causal a.txt --model.layers 0", "--model.layers"),
        ("train causal a.txt --data.length 512 --model.context 64", "512 is longer than --model.context 64"),
        ("train causal a.txt --batch-tokens 100 --data.length 64", "The nearest that is: 128"),
        ("train causal a.txt --vocab-size 100", "at least 257"),
        ("train causal a.txt --model.set hiden_act=relu", "Did you mean hidden_act?"),
        ("train causal b.txt", "Did you mean"),
        ("train causal empty.txt", "empty"),
        ("train causal", "No data was given"),
        ("resume runs/none", "not a run folder"),
        ("generate runs/none/model --prompt x", "There is no model"),
    ],
)
def test_a_mistake_gets_status_2_and_leaves_no_run(tmp_path, monkeypatch, capsys, command, told):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "a.txt", ["Some text."])
    write_lines(tmp_path / "empty.txt", [])
    write_lines(tmp_path / "bad.toml", ["[model]", "layres = 2"])
    assert main(command.split()) == 2
    output = capsys.readouterr()
    assert told in output.err and not output.out and not list(tmp_path.glob("runs/*"))


@pytest.mark.parametrize(
    ("text", "amount", "unit"),
    [
        ("90s", 90, "seconds"),
        ("10m", 600, "seconds"),
        ("10min", 600, "seconds"),
        ("1.5h", 5400, "seconds"),
        ("2000steps", 2000, "steps"),
        ("500M-tokens", 5e8, "tokens"),
        ("2B-tokens", 2e9, "tokens"),
        ("3epochs", 3, "epochs"),
    ],
)
def test_budgets_carry_units(text, amount, unit):
    assert parse_duration(text) == Duration(amount, unit)


def test_flags_win_over_a_runs_own_file_and_a_dry_run_writes_nothing(kiln, reference):
    result = kiln("train", "--config", reference / "run.toml", "--model.layers", "3", "--dry-run", "--json").json
    assert (result["plan"]["model"]["layers"], result["plan"]["model"]["width"]) == (3, 32)
    assert result["step"] == 1 and result["loss"] > 0 and not list(kiln.folder.iterdir())


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\n"), ("utf-8", "\r")])
def test_a_config_reads_as_editors_save_it(tmp_path, encoding, newline):
    lines = ['budget = "5min"', "batch-tokens = 512", "[data]", 'sources = ["café"]', ""]
    (tmp_path / "a.toml").write_bytes(newline.join(lines).encode(encoding))
    options = build(AllOptions, read_config(AllOptions, tmp_path / "a.toml"))
    assert (options.budget, options.batch_tokens, options.data.sources) == ("5min", 512, ["café"])


def test_a_script_needs_no_main_guard(kiln, text):
    script = f"""
import lmkiln
summary = lmkiln.train("causal", {str(text)!r}, budget="600-tokens", batch_tokens=128, model={{"width": 32}})
print(summary["tokens"], len(list(lmkiln.batches(summary["run"], steps="0:2"))))
"""
    write_lines(kiln.folder / "script.py", [script])
    tokens, rows = map(int, kiln(program=["script.py"]).stdout.split())
    assert 600 <= tokens < 600 + 128 and rows >= 2


def test_the_run_folder_holds_the_plan_with_its_reasons(reference):
    plan = read_json(reference / "plan.json")
    summary = read_json(reference / "summary.json")
    assert all(plan["reasons"][name] for name in ("vocabulary", "model", "context", "batch", "rates", "device"))
    assert (summary["steps"], plan["format_version"]) == (40, 2)
    assert {"tokens", "train_seconds", "valid_loss", "ledger"} <= set(summary)


def test_plain_lines_when_not_in_a_terminal(kiln, text):
    ran = kiln("train", "causal", text, *TINY, "--budget", "3steps")
    assert "\x1b" not in ran.stderr and "\r" not in ran.stderr
    assert "Plan:" in ran.stderr and "step 1  loss" in ran.stderr and "Sample:" in ran.stdout
