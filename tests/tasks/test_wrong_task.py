"""Data that plainly belongs to another task gets a message that names that task."""

import json

import pytest
from support import reviews, sentences, write_lines

import lmkiln

TEXTS = sentences(40)


def json_lines(rows):
    return [json.dumps(row) for row in rows]


def exchange(text):
    return [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes, it does."}]


FILES = {
    "book.txt": TEXTS,
    "reviews.csv": reviews(40),
    "chats.jsonl": json_lines({"messages": exchange(text)} for text in TEXTS),
    "prompts.jsonl": json_lines({"instruction": text, "response": text.upper()} for text in TEXTS),
    "pairs.jsonl": json_lines({"translation": {"en": text, "de": text[::-1]}} for text in TEXTS),
}


def prepare(tmp_path, task, name, lines=None, **options):
    return lmkiln.prepare(
        task, write_lines(tmp_path / name, lines or FILES[name]), tokenizer="bytes", launcher="inline", **options
    )


@pytest.mark.parametrize(
    ("task", "name", "right"),
    [
        ("causal", "chats.jsonl", "chat"),
        ("masked", "prompts.jsonl", "chat"),
        ("classify", "chats.jsonl", "chat"),
        ("seq2seq", "chats.jsonl", "chat"),
        ("chat", "reviews.csv", "classify"),
        ("chat", "book.txt", "causal"),
        ("classify", "book.txt", "causal"),
        ("causal", "pairs.jsonl", "seq2seq"),
        ("chat", "pairs.jsonl", "seq2seq"),
    ],
)
@pytest.mark.parametrize("skips", [False, True])
def test_the_right_task_is_named_and_nothing_is_called_damaged(tmp_path, task, name, right, skips):
    with pytest.raises(lmkiln.InputError) as caught:
        prepare(tmp_path, task, name, **{"data.skip_damaged": skips})
    message = str(caught.value).replace(str(tmp_path), "")
    assert f"is data for `lmkiln train {right}`" in message and "damaged" not in message


@pytest.mark.parametrize(
    ("task", "name", "options"),
    [
        ("causal", "reviews.csv", {}),
        ("masked", "prompts.jsonl", {"data.column": "response"}),
        ("seq2seq", "prompts.jsonl", {}),
        ("causal", "chats.jsonl", {"data.format": "text"}),
    ],
)
def test_data_that_two_tasks_can_use_serves_both(tmp_path, task, name, options):
    assert prepare(tmp_path, task, name, **options)["tokens"] > 1000


@pytest.mark.parametrize(("task", "name"), [("causal", "reviews.csv"), ("chat", "chats.jsonl")])
def test_real_damage_is_still_called_that(tmp_path, task, name):
    with pytest.raises(lmkiln.InputError, match="skip-damaged") as caught:
        prepare(tmp_path, task, name, [*FILES[name], '"a,b,{'])
    assert "is data for" not in str(caught.value)
