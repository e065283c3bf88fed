import csv
import json

import pytest
from support import read_json, train_here, write_lines
from transformers import AutoTokenizer

import lmkiln


def turn(role, content):
    return {"role": role, "content": content}


def said(who, value):
    return {"from": who, "value": value}


ASKED = [turn("system", "Be kind."), turn("user", "Who?\n\nHere.")]
GOOD = turn("assistant", "The owl.")
BAD = turn("assistant", "[No]")
PAIR = {"prompt": ASKED, "chosen": [GOOD], "rejected": [BAD]}
TEXTS = {"chosen": "The owl.", "rejected": "[No]"}
LAYOUTS = {
    "TRL": PAIR,
    "TRL with no prompt": {"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]},
    "UltraFeedback": {"prompt": "Who?\n\nHere.", "chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]},
    "repeated prompt": {"prompt": ASKED, "chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]},
    "Alpaca": {"system": "Be kind.", "instruction": "Who?", "input": "Here.", "output": "An owl does.", **TEXTS},
    "a judge's reasons": {"system": "Be kind.", "question": "Who?\n\nHere.", "rationale": "It is kinder.", **TEXTS},
    "ShareGPT": {
        "conversations": [said("system", "Be kind."), said("human", "Who?\n\nHere.")],
        "chosen": said("gpt", "The owl."),
        "rejected": said("gpt", "[No]"),
    },
    "OpenAI": {"input": {"messages": ASKED}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
}


def write_rows(path, rows):
    return write_lines(path, map(json.dumps, rows))


def records(kiln, path, *options):
    return kiln.here("records", path, "--task", "prefer", *options).rows


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_the_same_pair_from_json_and_from_csv(kiln, name):
    row = LAYOUTS[name]
    assert records(kiln, write_rows(kiln.folder / "pairs.jsonl", [row])) == [PAIR]
    with (kiln.folder / "pairs.csv").open("w", newline="", encoding="utf-8-sig") as file:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
        csv.writer(file).writerows([[name.title() for name in row], cells, cells])
    assert records(kiln, "pairs.csv") == [PAIR, PAIR]


def test_other_columns_can_be_named(kiln):
    write_rows(kiln.folder / "pairs.jsonl", [{"q": "Who?", "bad": "No.", "good": "The owl."}])
    assert "PROMPT,CHOSEN,REJECTED" in kiln.here("prepare", "prefer", "pairs.jsonl", status=2).stderr
    wanted = {"prompt": "Who?", "chosen": "The owl.", "rejected": "No."}
    assert records(kiln, "pairs.jsonl", "--data.column", "q,good,bad") == [wanted]


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("task", ["chat", "causal"])
def test_other_tasks_point_here(kiln, task, name):
    write_rows(kiln.folder / "pairs.jsonl", [LAYOUTS[name]] * 3)
    told = kiln.here("prepare", task, "pairs.jsonl", status=2).stderr
    assert "`lmkiln train prefer`" in told and "damaged" not in told


def test_conversations_are_sent_to_chat_and_real_damage_is_named(kiln):
    write_rows(kiln.folder / "chats.jsonl", [{"messages": [*ASKED, GOOD]}])
    assert "`lmkiln train chat`" in kiln.here("prepare", "prefer", "chats.jsonl", status=2).stderr
    write_rows(kiln.folder / "pairs.jsonl", [PAIR, {"prompt": ASKED, "chosen": [GOOD]}])
    assert (
        "line 2: the record has no field 'rejected'" in kiln.here("prepare", "prefer", "pairs.jsonl", status=2).stderr
    )
    write_rows(kiln.folder / "same.jsonl", [PAIR | {"rejected": [GOOD]}])
    assert "(1 same replies)" in kiln.here("prepare", "prefer", "same.jsonl", status=2).stderr


def test_pairs_that_teach_nothing_are_counted_and_long_ones_are_cut(tmp_path, capsys):
    rows = [
        {"prompt": "Who?", "chosen": "The owl.", "rejected": "The hen.", "output": "An owl does."},
        {"prompt": "Who?", "chosen": "The " + "owl " * 30, "rejected": "No."},
        {"prompt": "Who?" * 30, **TEXTS},
        {"prompt": "Who?", "chosen": "Yes.", "rejected": "Yes."},
        {"prompt": "Who?", "chosen": "Yes.", "rejected": None},
        {"prompt": " ", **TEXTS},
        {"chosen": [turn("user", "Who?"), GOOD], "rejected": [turn("user", "Why?"), BAD]},
    ]
    options = {"tokenizer": "bytes", "data.length": 20, "model.width": 32, "batch_tokens": 100, "budget": "1steps"}
    run = train_here("prefer", write_rows(tmp_path / "pairs.jsonl", rows), out=tmp_path / "run", **options)
    ledger = read_json(run / "summary.json")["ledger"]
    assert (ledger["kept"], ledger["truncated"]) == (2, 1)
    assert ledger["dropped"] == dict.fromkeys(
        ["too_long", "same_replies", "no_reply", "no_prompt", "different_prompts"], 1
    )
    assert "'output' holds text that is not used" in capsys.readouterr().err
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    targets = [tokenizer.decode([x for x in row["labels"] if x >= 0]) for row in lmkiln.batches(run)]
    assert targets == ["owl.<|end|>\n", "hen.<|end|>\n", "The owl owl", "No.<|end|>\n"]


def test_two_whole_texts_are_read_without_a_template(tmp_path, tiny_chat_models):
    opening = "\n\nHuman: Who?\n\nAssistant:"
    data = write_rows(tmp_path / "pairs.jsonl", [{"chosen": f"{opening} The owl.", "rejected": f"{opening} No."}])
    run = train_here("prefer", data, base=tiny_chat_models / "gpt2", budget="1steps", out=tmp_path / "run")
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    chosen, rejected = lmkiln.batches(run)
    assert tokenizer.decode(chosen["input_ids"]).startswith(f"{opening} The owl.")
    assert tokenizer.decode([x for x in rejected["labels"] if x >= 0]).strip() == f"No.{tokenizer.eos_token}"


@pytest.mark.parametrize(("name", "pairs"), [("dpo_demo", 300), ("polite_dpo", 1094)])
def test_the_public_layouts(public_data, name, pairs):
    (file,) = (public_data / name).glob("*.json.gz")
    assert len(list(lmkiln.records(file, task="prefer"))) == pairs
