"""Help and completion follow the task, and load no more than they need."""

import re

import pytest

from lmkiln.cli import main
from lmkiln.config.loader import fields_of, flag
from lmkiln.tasks import TASKS, AllOptions
from lmkiln.tasks.options import tasks_reading


@pytest.fixture
def help_of(capsys):
    def page(*words):
        with pytest.raises(SystemExit, match="0"):
            main([*words, "--help"])
        return capsys.readouterr().out

    return page


def listed_flags(page):
    return re.findall(r"^  (--\S+)", page, re.M)


@pytest.mark.parametrize("task", TASKS)
def test_a_task_shows_each_option_that_it_accepts_once_and_no_other(help_of, task):
    keys = [key for key, _ in fields_of(AllOptions) if key not in ("task", "data.sources")]
    accepted = [flag(key) for key in keys if task in (tasks_reading(key) or TASKS)]
    assert sorted(listed_flags(help_of("train", task))) == sorted([*accepted, "--config", "--json", "--help"])


def test_the_common_options_come_first_and_then_the_tasks_own(help_of):
    shown = listed_flags(help_of("prepare", "--seed", "1", "masked", "books"))
    assert shown[:4] == ["--budget", "--out", "--base", "--valid"]
    assert shown.index("--mask.rate") < shown.index("--seed") < shown.index("--slurm.nodes")
    assert "--source" not in shown


def test_without_a_task_the_tasks_are_listed(help_of):
    page = help_of("train")
    assert all(f"  {name} " in page for name in TASKS)
    assert "--budget" in page
    assert len(page.splitlines()) < 25 + 2 * len(TASKS)


def test_help_does_not_run_a_users_code_and_corrects_a_misspelt_task(help_of, capsys):
    shown = listed_flags(help_of("train", "absent.py:Mine"))
    assert "--data.weights" in shown
    assert "--mask.rate" not in shown
    assert main(["train", "maskd", "--help"]) == 2
    assert "Did you mean masked?" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("train masked --mask.r", ["--mask.rate"]),
        ("train causal --mask.r", []),
        ("train chat --lora.r", ["--lora.rank"]),
        ("train denoise --noise.kind s", ["span"]),
        ("train chat fi", []),
    ],
)
def test_completion_follows_the_task(capsys, typed, offered):
    assert main(["--complete", *typed.split()]) == 0
    assert capsys.readouterr().out.split() == offered


@pytest.mark.parametrize(
    ("words", "unwanted"),
    [
        ("--help", {"pydantic", "numpy"}),
        ("--complete tr", {"pydantic", "numpy"}),
        ("generate --help", {"numpy"}),
        ("train causal --help", {"torch", "transformers"}),
    ],
)
def test_help_imports_nothing_heavy(kiln, words, unwanted):
    ran = kiln(*words.split(), program=["-X", "importtime", "-m", "lmkiln"])
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert "lmkiln.cli" in imported
    assert not imported & unwanted
