"""Training on tool calls, and what a run reports of its replies."""

import itertools
import json
import shutil

import pytest
from support import ANIMALS, read_json, train_here, write_lines
from transformers import AutoTokenizer

import lmkiln
from lmkiln.data.preparing import identity
from lmkiln.tasks.review import Review

TOOLS = [{"name": "feed"}, {"name": "walk"}]


def rows(names=("feed", "feed")):
    for number in range(120):
        call = {"name": names[number % 2], "arguments": {"who": ANIMALS[number % 5]}}
        turns = [f"{number} is hungry", json.dumps(call), "ok", "Done."]
        roles = ("human", "function_call", "observation", "gpt")
        conversation = [{"from": role, "value": text} for role, text in zip(roles, turns, strict=True)]
        yield json.dumps({"conversations": conversation, "tools": json.dumps(TOOLS)})


@pytest.fixture(scope="session")
def caller(made_once):
    def make(kiln):
        data = write_lines(kiln.folder / "calls.jsonl", rows())
        model = {"width": 64, "layers": 2}
        train_here(
            "chat", data, model=model, vocab_size=330, batch_tokens=512, budget="40steps", out=kiln.folder / "run"
        )

    return made_once("caller", make) / "run"


def test_the_share_of_right_calls_is_reported(tmp_path, caller):
    summary = read_json(caller / "summary.json")
    assert summary["valid_tool_calls_checked"] == summary["ledger"]["held_out"] > 5
    assert summary["valid_tool_calls_parsed"] == summary["valid_tool_calls_right"] == 1
    assert "Parse and name the right tool" in (caller / "report.html").read_text(encoding="utf-8")
    # Half of these want another tool than the model has learnt.
    found = lmkiln.evaluate(caller, write_lines(tmp_path / "other.jsonl", list(rows(("feed", "walk")))[:20]))
    assert (found["tool_calls_checked"], found["tool_calls_parsed"]) == (20, 1)
    assert found["tool_calls_right"] == 0.5


def test_replies_stop_when_their_share_of_a_time_budget_is_spent(tmp_path, caller, monkeypatch):
    ticks = itertools.count()
    init = Review.__init__
    # On this clock a token takes a second, and the replies get 2% of 150 s.
    monkeypatch.setattr(Review, "__init__", lambda self, before, *_: init(self, before, 150, 1e6, lambda: next(ticks)))
    run = train_here("chat", caller.parent / "calls.jsonl", base=caller, budget="1steps", out=tmp_path / "run")
    summary = read_json(run / "summary.json")
    (section,) = summary["sections"]
    for _, before, after, wanted in section["rows"]:
        assert all(x.endswith(" …") and wanted.startswith(x[:-2]) and len(x) < 20 for x in (before, after))
    assert "valid_tool_calls_right" not in summary and "time to check 0 of" in (run / "notices.jsonl").read_text()


def test_generate_takes_the_definitions(tmp_path, caller):
    file = write_lines(tmp_path / "tools.json", [json.dumps(TOOLS)])
    reply = lmkiln.generate(caller, "7 is hungry", tools=file, greedy=True)
    assert json.loads(reply.removeprefix("<tool_call>").removesuffix("</tool_call>"))["name"] == "feed"
    with pytest.raises(lmkiln.InputError, match="must be a JSON file with a list of tools"):
        lmkiln.generate(caller, "7 is hungry", tools=write_lines(file, ["feed, walk"]))


def test_the_report_has_the_replies_before_and_after(tmp_path, chatter):
    data, valid = (
        write_lines(tmp_path / f"{n}.jsonl", [json.dumps({"prompt": f"Say {x}", "response": "<b>No"}) for x in animals])
        for n, animals in enumerate([ANIMALS[2:], ANIMALS[:2]])
    )
    run = train_here(
        "chat", data, valid=valid, base=chatter, optimizer={"lr": 0.01}, budget="25steps", out=tmp_path / "run"
    )
    (section,) = read_json(run / "summary.json")["sections"]
    assert section["columns"] == ["Prompt", "Before", "After", "In the data"]
    assert sorted(section["rows"]) == sorted([f"Say {x}", f"The {x}.", "<b>No", "<b>No"] for x in ANIMALS[:2])
    assert f"<td>The {ANIMALS[0]}.</td><td>&lt;b&gt;No</td>" in (run / "report.html").read_text(encoding="utf-8")


def test_a_templates_refusal_is_quoted(kiln, chatter):
    folder = shutil.copytree(chatter / "tokenizer", kiln.folder / "strict")
    template = read_json(folder / "tokenizer_config.json")["chat_template"]
    check = "{% if messages[0].role == 'system' %}{{ raise_exception('Nothing before the user') }}{% endif %}"
    (folder / "chat_template.jinja").write_text(check + template)
    for systems, status in [(["Be brief."], 2), (["Be brief.", ""], 0)]:
        write_lines(
            kiln.folder / "a.jsonl", [json.dumps({"system": x, "prompt": "a", "response": "b"}) for x in systems]
        )
        told = kiln.here("prepare", "chat", "a.jsonl", "--tokenizer", folder, status=status).stderr
        assert "(Nothing before the user)" in " ".join(told.split())


def test_a_run_of_version_1_goes_on_reading_as_it_began(tmp_path, monkeypatch):
    from lmkiln.tasks.chat.task import Chat, ChatBatches, ExampleBatches

    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "BAD", "weight": 0}]
    row = {"system": "SYSTEM", "messages": [*turns, turns[0], {"role": "assistant", "content": "GOOD"}]}
    data = write_lines(tmp_path / "chats.jsonl", [json.dumps(row)])
    options = {"tokenizer": "bytes", "model": {"width": 32}, "budget": "1steps"}
    with monkeypatch.context() as patch:
        patch.setattr(identity, "FORMAT_VERSION", 1)
        patch.setattr(Chat, "is_version_1", True)
        patch.setattr(ChatBatches, "prepare", ExampleBatches.prepare)
        old = train_here("chat", data, out=tmp_path / "old", **options)
    new = train_here("chat", data, out=tmp_path / "new", **options)
    decode = AutoTokenizer.from_pretrained(new / "model").decode
    for run, has_system, trained in [(old, False, "BAD<|end|>GOOD<|end|>"), (new, True, "GOOD<|end|>")]:
        row = next(iter(lmkiln.batches(run)))
        assert ("SYSTEM" in decode(row["input_ids"])) == has_system
        assert decode([label for label in row["labels"] if label >= 0]).startswith(trained)
