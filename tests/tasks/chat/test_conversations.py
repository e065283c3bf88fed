"""What is read from each layout of chat data, as `lmkiln records` shows it."""

import csv
import json

import pytest
from support import write_lines

import lmkiln

ASKED = {"role": "user", "content": "Where is it?"}
ANSWERED = {"role": "assistant", "content": "On the shelf."}
FIND = {"name": "find", "description": "Finds a thing.", "parameters": {"type": "object"}}
CALL = {"name": "find", "arguments": {"item": "é"}}
WRITTEN_CALL = CALL | {"arguments": json.dumps(CALL["arguments"])}
WITH_TOOLS = {
    "messages": [
        ASKED,
        {"role": "assistant", "content": "", "tool_calls": [{"id": "call00000", "type": "function", "function": CALL}]},
        {"role": "tool", "content": '{"shelf": 1}', "tool_call_id": "call00000", "name": "find"},
        ANSWERED,
    ],
    "tools": [{"type": "function", "function": FIND}],
}


def shown(tmp_path, *rows, **options):
    return list(lmkiln.records(write_lines(tmp_path / "chats.jsonl", map(json.dumps, rows)), **options))


def turns(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


@pytest.mark.parametrize(
    "row",
    [
        WITH_TOOLS,
        {
            "messages": [
                ASKED,
                {"role": "assistant", "content": None, "function_call": WRITTEN_CALL},
                {"role": "function", "name": "find", "content": {"shelf": 1}},
                ANSWERED,
            ],
            "functions": [FIND],
        },
        {
            "conversations": [
                {"from": "human", "value": ASKED["content"]},
                {"from": "function_call", "value": json.dumps(CALL)},
                {"from": "observation", "value": '{"shelf": 1}'},
                {"from": "gpt", "value": ANSWERED["content"]},
            ],
            "tools": json.dumps([FIND]),
        },
    ],
)
def test_each_layout_of_tool_calls_gives_the_same(tmp_path, row):
    assert shown(tmp_path, row) == [WITH_TOOLS]


def test_tools_come_through_csv_and_parquet(tmp_path):
    with (tmp_path / "chats.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [WITH_TOOLS, map(json.dumps, WITH_TOOLS.values()), [json.dumps(turns("a", "b")), ""]]
        )
    assert list(lmkiln.records(tmp_path / "chats.csv", task="chat")) == [WITH_TOOLS, {"messages": turns("a", "b")}]
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [WITH_TOOLS, json.loads(json.dumps(WITH_TOOLS).replace('"item"', '"place"'))]
    parquet.write_table(arrow.Table.from_pylist(rows), tmp_path / "chats.parquet")
    assert list(lmkiln.records(tmp_path / "chats.parquet")) == rows


@pytest.mark.parametrize(
    ("row", "column", "expected"),
    [
        ({"context": "C.", "question": "Q?", "answer": 7}, None, turns("Q?\n\nC.", "7")),
        (
            {"prompt": "Q?", "input": "I.", "context": ["C.", "D."], "output": "A."},
            None,
            turns("Q?\n\nI.\n\nC.\n\nD.", "A."),
        ),
        ({"prompt": "Q?", "context": "C.", "output": "A."}, "prompt,output", turns("Q?", "A.")),
        ({"a": "A.", "b": "B.", "c": "C."}, "b,a,c", turns("B.\n\nA.", "C.")),
        ({"instruction": "Q?", "output": "A.", "history": [["P?", "B."]]}, None, turns("P?", "B.", "Q?", "A.")),
        ({"prompt": turns("P?", "B.", "Q?"), "completion": "A."}, None, turns("P?", "B.", "Q?", "A.")),
        (
            {"System": "S.", "messages": turns("Q?", "A.")},
            None,
            [{"role": "system", "content": "S."}, *turns("Q?", "A.")],
        ),
        (
            {"question": "Q?", "reasoning": "R.", "answer": "A."},
            None,
            [*turns("Q?"), {"role": "assistant", "content": "A.", "reasoning_content": "R."}],
        ),
        (
            {"messages": [ASKED, ANSWERED | {"weight": 0}, ASKED, ANSWERED | {"thinking": "R.", "weight": 1}]},
            None,
            [ASKED, ANSWERED | {"weight": 0}, ASKED, ANSWERED | {"reasoning_content": "R."}],
        ),
    ],
)
def test_every_field_of_content_is_read(tmp_path, row, column, expected):
    assert shown(tmp_path, row, task="chat", data={"column": column}) == [{"messages": expected}]


def test_a_late_field_is_read_and_what_is_not_is_named(kiln):
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}
    rows = [
        *[{"messages": [ASKED, ANSWERED]}] * 300,
        {"messages": [ASKED, ANSWERED | {"critique": "Too short."}, ASKED], "system": "Be brief.", "note": "From Ann"},
        {"messages": [image, ANSWERED]},
    ]
    ran = kiln.here("records", write_lines(kiln.folder / "chats.jsonl", map(json.dumps, rows)))
    assert json.loads(ran.stdout.splitlines()[-1])["messages"][0] == {"role": "system", "content": "Be brief."}
    told = " ".join(ran.stderr.split())
    assert all(part in told for part in ("'critique'", "'note'", "after a conversation's last reply", "1 unsupported"))
    assert "damaged" not in told


def test_text_is_still_shown_as_text_and_a_broken_call_is_explained(tmp_path):
    assert shown(tmp_path, {"text": "Hello.", "messages": [ASKED, ANSWERED]}) == [{"text": "Hello."}]
    broken = {"role": "assistant", "tool_calls": [{"function": {"name": "find", "arguments": "{item"}}]}
    with pytest.raises(lmkiln.InputError, match="line 1: the arguments of the call to 'find' are not a JSON object"):
        shown(tmp_path, {"messages": [ASKED, broken]})
    with pytest.raises(lmkiln.InputError, match="Did you mean"):
        shown(tmp_path, {"text": "Hello."}, task="chats")
