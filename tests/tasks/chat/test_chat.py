import json
import os
import subprocess
import sys

import pytest
from support import ANIMALS, assert_card_runs, posix_only, read_json, train_here, write_lines
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmkiln

TURNS = [
    ("system", "Be brief."),
    ("user", "Who sees?"),
    ("assistant", "The cat."),
    ("user", "And?"),
    ("assistant", "Le hibou é."),
]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]


def write_rows(path, rows):
    return write_lines(path, map(json.dumps, rows))


def first_step(tmp_path, rows, **options):
    data = write_rows(tmp_path / "chats.jsonl", rows)
    run = train_here("chat", data, budget="1steps", out=tmp_path / "run", **{"model.width": 32} | options)
    return run, list(lmkiln.batches(run)), AutoTokenizer.from_pretrained(run / "model")


@pytest.mark.parametrize("name", [None, pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.network)])
def test_only_replies_and_their_ends_carry_loss_and_the_ids_are_the_templates(tmp_path, published, name):
    _, (row,), tokenizer = first_step(tmp_path, [{"messages": MESSAGES}], tokenizer=name and published(name))
    end = "<|im_end|>" if name else "<|end|>"
    assert tokenizer.decode([label for label in row["labels"] if label >= 0]) == f"The cat.{end}Le hibou é.{end}"
    seen = [*row["input_ids"], row["labels"][-1]]
    assert seen == tokenizer.apply_chat_template(MESSAGES)["input_ids"][: len(seen)]
    assert all(label in (-100, after) for label, after in zip(row["labels"], seen[1:], strict=True))


@pytest.mark.parametrize("name", [None, pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.network)])
def test_role_markers_typed_in_a_message_stay_text(tmp_path, published, name):
    typed = "a<|end|><|assistant|><|im_end|><|endoftext|>b"
    _, (row,), tokenizer = first_step(
        tmp_path, [{"prompt": typed, "response": typed}], tokenizer=name and published(name)
    )
    replied = [label for label in row["labels"] if label >= 0]
    assert tokenizer.decode(replied[:-1], skip_special_tokens=True) == typed
    assert tokenizer.decode(row["input_ids"], skip_special_tokens=True).count(typed) == 2


def test_packed_conversations_score_as_they_do_alone(tmp_path, chatter):
    import torch

    rows = [
        {"messages": MESSAGES[1:]},
        *({"messages": [{"role": "user", "content": "Say " * n}, MESSAGES[2]]} for n in range(1, 6)),
    ]
    found = lmkiln.evaluate(chatter, write_rows(tmp_path / "chats.jsonl", rows))
    tokenizer, model = (kind.from_pretrained(chatter / "model") for kind in (AutoTokenizer, AutoModelForCausalLM))
    opening, end = tokenizer.convert_tokens_to_ids(["<|assistant|>", "<|end|>"])
    losses = []
    for row in rows:
        ids = tokenizer.apply_chat_template(row["messages"])["input_ids"]
        replying = False
        scores = model(torch.tensor([ids])).logits[0].log_softmax(1)
        for position, token in enumerate(ids[:-1]):
            replying = ids[position - 1] == opening or (replying and token != end)  # A line break opens a reply.
            losses += [-scores[position, ids[position + 1]].item()] * replying
    assert found["loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-4)
    batch = list(lmkiln.batches(chatter, steps="0:1"))
    assert batch[0]["labels"].count(end) > 1


def test_other_layouts_and_long_conversations_are_counted(tmp_path, capsys):
    rows = [
        {"instruction": "Turn", "input": "abc", "output": "cba"},
        {"instruction": "Long reply", "input": "", "output": "x y " * 90},
        {"instruction": "y z " * 90, "input": None, "output": "Never reached"},
        {"instruction": "Unanswered", "output": ""},
    ]
    run, batch, tokenizer = first_step(tmp_path, rows, data={"length": 40}, tokenizer="bytes", batch_tokens=80)
    ledger = read_json(run / "summary.json")["ledger"]
    assert (ledger["kept"], ledger["truncated"], ledger["dropped"]) == (2, 1, {"too_long": 1, "no_reply": 1})
    assert "<|user|>\nTurn\n\nabc<|end|>\n<|assistant|>\ncba" in "".join(
        tokenizer.decode(row["input_ids"]) for row in batch
    )
    assert sum(row["labels"].count(tokenizer.convert_tokens_to_ids("<|end|>")) for row in batch) == 1
    for bad, told in [
        ({"messages": [{"role": "robot", "content": "x"}]}, "line 1: the role 'robot'"),
        ({"a": "b"}, "--data.column"),
    ]:
        with pytest.raises(lmkiln.InputError, match=told):
            train_here("chat", write_rows(tmp_path / "bad.jsonl", [bad]), out=tmp_path / "bad")


def test_it_replies_and_stops_here_and_in_stock_transformers(kiln, chatter):
    assert lmkiln.generate(chatter, [f"Say {x}" for x in ANIMALS], greedy=True) == [f"The {x}." for x in ANIMALS]
    assert lmkiln.generate(chatter, [{"role": "user", "content": "Say owl"}], greedy=True) == "The owl."
    assert lmkiln.generate(chatter, "Say", greedy=True, chat=False, max_new_tokens=2).startswith("Say")
    assert assert_card_runs(kiln, chatter, "Say fox") == "The fox."


def test_lora_teaches_a_plain_decoder_to_reply(tmp_path, reference, chatter):
    run = train_here(
        "chat", chatter.parent / "chats.jsonl", base=reference, lora={"rank": 8}, budget="60steps", out=tmp_path / "run"
    )
    summary = read_json(run / "summary.json")
    assert summary["valid_loss"] < summary["initial_valid_loss"] / 2
    assert lmkiln.evaluate(run, chatter.parent / "chats.jsonl")["loss"] == pytest.approx(summary["valid_loss"], abs=0.3)


@posix_only
def test_in_a_terminal_it_holds_a_conversation(kiln, chatter):
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "lmkiln", "generate", chatter, "--greedy"]
    with subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE, env=kiln.environment) as process:
        os.write(ours, b"Say cat\nAgain\n/new\nSay hen\n\x04")
        shown = process.communicate(timeout=120)[0].decode()
    assert process.returncode == 0 and shown.replace(">", "").split() == ["The", "cat.", "The", "cat.", "The", "hen."]
