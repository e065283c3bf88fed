"""Lists of messages and of tools, from the fields of OpenAI's layout or ShareGPT's."""

import json
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lmkiln.config.limits import MAX_TURNS
from lmkiln.data.reading.rows import Unusable, text_of
from lmkiln.data.reading.sizes import TOO_MANY_VALUES, has_too_many_values
from lmkiln.data.reading.types import Row
from lmkiln.data.tokenizers.chat_messages import THOUGHT_END, Message, Tool, ToolCall

_FIRST_ROLES = {name: name for name in ("system", "user", "assistant", "tool")}
_FIRST_ROLES |= {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "developer": "system"}
_ROLES = _FIRST_ROLES | dict.fromkeys(
    ("observation", "function", "function_response", "tool_response", "ipython"), "tool"
)
_CALLING_ROLES = ("function_call", "tool_call")  # Such a message's content is the JSON of its calls.
REASONING = ("reasoning_content", "reasoning", "thinking")
_WEIGHTS = ("weight", "train", "loss")
_PLAIN_FIELDS = ("role", "from", "content", "value")
MESSAGE_FIELDS = (*_PLAIN_FIELDS, "tool_calls", "function_call", *REASONING)


class Unsupported(Unusable):
    """Says what a sound conversation has that lmkiln can't train on."""


def parsed(value: Any) -> Any:
    """Returns what a string of JSON holds, as in a cell of a CSV file. Any other value comes back as it is."""
    if isinstance(value, str):
        if has_too_many_values(value):
            raise Unusable(TOO_MANY_VALUES)
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def messages_of(value: Any, see: Callable[[dict[str, Any]], None] = lambda fields: None) -> list[Message]:
    """Returns the messages in a list of dicts, or in the JSON of one. `see` is shown each dict."""
    messages: list[Message] = []
    for fields in _dicts(value):
        see(fields)
        message = _message(fields)
        last = messages[-1] if messages else None
        only_calls = message.calls and not (message.content or message.reasoning)
        # ShareGPT gives each call a message of its own, where a template wants one turn.
        if last and only_calls and (last.role, last.is_context) == (message.role, message.is_context):
            messages[-1] = last._replace(calls=last.calls + message.calls)
        else:
            messages.append(message)
    return _with_call_ids(messages)


def version_1_messages(value: Any) -> list[Message]:
    """Returns the messages as runs of format version 1 read them, which knew only roles and plain text."""
    messages = []
    for fields in _dicts(value):
        content = fields.get("content", fields.get("value"))
        parts = content if isinstance(content, list) else [{"text": content}]
        if _role_name(fields) not in _FIRST_ROLES or fields.get("tool_calls") or not all(map(_is_text_part, parts)):
            raise Unusable("this run began before lmkiln read any message but plain text")
        messages.append(_message({name: fields[name] for name in _PLAIN_FIELDS if name in fields}))
    return messages


def _dicts(value: Any) -> list[dict[str, Any]]:
    value = parsed(value)
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise Unusable('the messages must be a list of objects like {"role": "user", "content": "Hello"}')
    if len(value) > MAX_TURNS:
        raise Unusable(f"the conversation has more than the limit of {MAX_TURNS:,} turns")
    return value


def _role_name(fields: dict[str, Any]) -> str:
    return str(fields.get("role", fields.get("from"))).strip().lower()


def _message(fields: dict[str, Any]) -> Message:
    name = _role_name(fields)
    content = fields.get("content", fields.get("value"))
    if name in _CALLING_ROLES:
        return _reply(fields, *_text_and_calls(content))
    role = _ROLES.get(name)
    if not role:
        raise Unusable(f"the role {name[:40]!r} is not system, user, assistant or tool")
    if role == "assistant":
        return _reply(fields, content, fields.get("tool_calls") or fields.get("function_call"))
    if role != "tool":
        return Message(role, _text(content, role))
    is_text = isinstance(content, str) or (isinstance(content, list) and all(map(_is_text_part, content)))
    result = _text(content if is_text else as_json(content), role)
    return Message(role, result, call_id=_word(fields.get("tool_call_id")), tool_name=_word(fields.get("name")))


def _text_and_calls(content: Any) -> tuple[str, Any]:
    """Splits the content of ShareGPT's calling message, which may reason before it calls."""
    if isinstance(content, str) and not content.lstrip().startswith(("{", "[")):
        thought, end, calls = content.partition(THOUGHT_END)
        if end:
            return thought + end, calls
    return "", content


def _reply(fields: dict[str, Any], content: Any, called: Any) -> Message:
    calls = tuple(map(_call, _listed(called)))
    reasoning = next((fields[name] for name in REASONING if fields.get(name)), "")
    text = "" if content is None and (calls or reasoning) else _text(content, "assistant")
    return Message("assistant", text, calls, _text(reasoning, "assistant"), is_context=weight_of(fields) == 0)


def weight_of(fields: dict[str, Any]) -> Any:
    return parsed(next((fields[name] for name in _WEIGHTS if fields.get(name) is not None), 1))


def _text(content: Any, role: str) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        for part in content:
            if isinstance(part.get("type"), str) and part["type"] != "text" and not _is_text_part(part):
                raise Unsupported("a part that is not text, such as an image")
        if all(map(_is_text_part, content)):
            content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise Unusable(f"a message of the {role} must have text as its content")
    return text_of(Row({"content": content}, 0, ()), "content")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _word(value: Any) -> str:
    return "" if value is None else _text(str(value), "tool")


def as_json(value: Any) -> str:
    """Returns a value's JSON. Raises Unusable if that is not text that a tokenizer accepts."""
    try:
        return _text(json.dumps(value, ensure_ascii=False), "tool")
    except (TypeError, RecursionError):
        raise Unusable("a tool's definition, arguments or result can't be written as JSON") from None


def _listed(value: Any) -> list[Any]:
    """Returns the items of a list, or of the JSON of one. One item may stand alone."""
    value = parsed(value.strip() if isinstance(value, str) else value)
    if not value or value != value:  # NaN marks an empty cell.
        return []
    return value if isinstance(value, list) else [value]


def _function(value: Any, what: str) -> dict[str, Any]:
    """Returns the object that names a tool, which OpenAI's layout wraps in another."""
    value = parsed(value)
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise Unusable(f'{what} must be JSON with the tool\'s "name", but it is {str(value)[:40]!r}')
    as_json(function)
    return function


def _call(value: Any) -> ToolCall:
    function = _function(value, "a tool call")
    arguments = parsed(function.get("arguments") or function.get("parameters") or {})
    if not isinstance(arguments, dict):
        raise Unusable(f"the arguments of the call to {function['name'][:40]!r} are not a JSON object")
    as_json(arguments)
    return ToolCall(function["name"], arguments, _word(parsed(value).get("id")))


def tools_of(value: Any) -> list[Tool]:
    """Returns the definitions in a list, or in the JSON of one, in the form that chat templates take."""
    return [{"type": "function", "function": _function(each, "a tool's definition")} for each in _listed(value)]


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Numbers the calls that have no id, and matches results with calls in turn. Some templates need both."""
    count = 0
    waiting = deque[ToolCall]()
    names: dict[str, str] = {}
    for number, message in enumerate(messages):
        if message.calls:
            # Nine letters and digits suit the strictest templates, which are Mistral's.
            waiting = deque(x._replace(id=x.id or f"call{n:05}") for n, x in enumerate(message.calls, count))
            count += len(waiting)
            names = {call.id: call.name for call in waiting}
            messages[number] = message._replace(calls=tuple(waiting))
        elif message.role == "tool" and waiting:
            next_id = waiting.popleft().id
            call_id = message.call_id or next_id
            messages[number] = message._replace(call_id=call_id, tool_name=message.tool_name or names.get(call_id, ""))
    return messages
