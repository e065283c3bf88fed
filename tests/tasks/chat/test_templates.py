"""Tools, reasoning and the loss under published chat templates, of which TRL ships copies."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from lmkiln.data.tokenizers.chat_messages import Message, ToolCall
from lmkiln.data.tokenizers.chat_template import ChatFormat
from lmkiln.data.tokenizers.factory import chat_tokenizer, extended_tokenizer, named_tokenizer
from lmkiln.tasks.chat.tool_calls import CallChecker
from lmkiln.util.events import Reporter

SPECIAL = re.compile(
    r"<\|\w+\|?>|<\w+\|>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]|</assistant>|<\uff5cend\u2581of\u2581sentence\uff5c>"
)
PARAMETERS = {"type": "object", "properties": {"item": {"type": "string", "description": "A thing."}}}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "DEFINITION", "parameters": PARAMETERS}}]
MESSAGES = [
    Message("user", "QUESTION one"),
    Message("assistant", "CONTEXT", is_context=True),
    Message("user", "QUESTION two "),
    Message("assistant", "", (ToolCall("find", {"item": "ARGUMENT"}, "call00000"),)),
    Message("tool", "RESULT", call_id="call00000", tool_name="find"),
    Message("assistant", "ANSWER one"),
    Message("user", "QUESTION three"),
    Message("assistant", "ANSWER two", reasoning="THOUGHT"),
]
NAMES = [None, "smollm2", "qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gemma3", "gemma4", "mistral_v3", "gptoss"]


def tokenizer_with(name, has_tools=True):
    """Returns a byte tokenizer with this template, or with lmkiln's."""
    tokenizer = named_tokenizer("bytes", Reporter())
    if name:
        trl = importlib.util.find_spec("trl") or pytest.skip("needs TRL")
        template = (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")
        settings = {"chat_template": template, "split_special_tokens": False, "bos_token": "<|start of text|>"}
        special = ["<|start of text|>", *sorted(set(SPECIAL.findall(template)))]
        tokenizer = extended_tokenizer(tokenizer, special, Reporter(), settings)
    return chat_tokenizer(tokenizer, Reporter(), has_tools)


@pytest.mark.parametrize("name", [*NAMES, "phi3", "deepseek_r1_distill", "olmo3_instruct"])
def test_all_reaches_the_model_and_only_what_it_writes_has_a_loss(name):
    tokenizer = tokenizer_with(name)
    events = []
    chat_format = ChatFormat(tokenizer, Reporter(events.append))
    ids, spans = chat_format.encode(MESSAGES, tools=TOOLS)
    text = tokenizer.decode(ids, keep_special=True)
    assert all(word in text for word in ("DEFINITION", "CONTEXT", "RESULT")) and not events
    replies = [tokenizer.decode(ids[start:end], keep_special=True) for start, end in spans]
    words = [re.findall("DEFINITION|QUESTION|CONTEXT|ARGUMENT|RESULT|ANSWER|THOUGHT", reply) for reply in replies]
    assert words == [["ARGUMENT"], ["ANSWER"], ["THOUGHT", "ANSWER"]]
    # The last reply's loss starts just where the generation prompt ends.
    assert ids[: spans[-1][0]] == chat_format.prompt_ids(MESSAGES[:-1], 10_000, TOOLS)
    assert {ids[spans[0][1] - 1], ids[spans[-1][1] - 1]} == set(chat_format.stops)
    checker = CallChecker(tokenizer)
    assert [checker.names(ids[start:end]) for start, end in spans] == [["find"], [], []]
    assert not checker.names(ids[spans[0][0] : spans[0][1] - 3])


@pytest.mark.parametrize("name", [None, "smollm2", "gemma3", "qwen3"])
def test_the_saved_template_gives_stock_transformers_the_same_ids(name):
    tokenizer = tokenizer_with(name)
    stock = AutoTokenizer.from_pretrained(tokenizer.folder)
    messages = [message.as_dict() for message in MESSAGES[:5]]
    wanted = stock.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True)["input_ids"]
    assert ChatFormat(tokenizer).prompt_ids(MESSAGES[:5], 10_000, TOOLS) == wanted
    # Without tools, it is the template that it was.
    plain = ChatFormat(tokenizer_with(name, has_tools=False))
    assert ChatFormat(tokenizer).prompt_ids(MESSAGES[:3], 10_000) == plain.prompt_ids(MESSAGES[:3], 10_000)


def test_space_after_a_message_does_not_hide_a_generation_prompt_of_plain_text():
    tokenizer = tokenizer_with("laguna")
    ids, ((start, _),) = ChatFormat(tokenizer).encode([Message("user", "Why? "), Message("assistant", "So.")])
    assert ids[:start] == ChatFormat(tokenizer).prompt_ids([Message("user", "Why? ")], 10_000)


def test_markers_in_tools_stay_text():
    tokenizer = tokenizer_with(None)
    tools = json.loads(json.dumps(TOOLS).replace("DEFINITION", "<|end|>"))
    call = Message("assistant", "", (ToolCall("find", {"<|user|>": "<|end|>"}, "a"),))
    ids, _ = ChatFormat(tokenizer).encode([MESSAGES[0], call], tools=tools)
    assert [ids.count(tokenizer.token_id(each)) for each in ("<|user|>", "<|end|>")] == [1, 3]  # Three turns.
    assert tokenizer.decode(ids).count("<|end|>") == 2


@pytest.mark.parametrize(
    ("name", "messages", "told"),
    [
        (
            "qwen3",
            [MESSAGES[0], Message("assistant", "A", reasoning="EARLIER"), *MESSAGES[-2:]],
            ["the reasoning of earlier replies"],
        ),
        ("smollm2", MESSAGES[2:4], ["the definitions of tools", "tool calls"]),
    ],
)
def test_what_a_template_leaves_out_is_named(name, messages, told):
    events = []
    ChatFormat(tokenizer_with(name, has_tools=False), Reporter(events.append)).encode(messages, tools=TOOLS)
    assert [event["text"] for event in events] == [
        f"The model's chat template leaves out or rewrites {x}." for x in told
    ]
