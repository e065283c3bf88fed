"""The messages of a conversation, and the dicts in which chat templates take them."""

from typing import Any, NamedTuple

Tool = dict[str, Any]  # A definition, as {"type": "function", "function": {"name": ..., "parameters": ...}}.
THOUGHT_START = "<think>"
THOUGHT_END = "</think>"


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str


class Message(NamedTuple):
    role: str
    content: str
    calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""
    call_id: str = ""  # Of a tool's result: the call that it answers, and that tool's name.
    tool_name: str = ""
    is_context: bool = False  # A reply that gets no loss.

    @property
    def is_target(self) -> bool:
        return self.role == "assistant" and not self.is_context

    def as_dict(self) -> dict[str, Any]:
        """Returns the message as transformers spells it, without the fields that are empty."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.calls
        ]
        others = {
            "reasoning_content": self.reasoning,
            "tool_calls": calls,
            "tool_call_id": self.call_id,
            "name": self.tool_name,
        }
        return {"role": self.role, "content": self.content} | {name: x for name, x in others.items() if x}

    def with_inline_reasoning(self) -> "Message":
        """Returns the message with any reasoning at the start of its content, as reasoning models write it."""
        if not self.reasoning:
            return self
        content = f"{THOUGHT_START}\n{self.reasoning.strip()}\n{THOUGHT_END}\n\n{self.content}"
        return self._replace(content=content, reasoning="")

    def thought_and_answer(self) -> tuple[str, str]:
        """Returns a reply's reasoning, whether that is in its own field or in the content, and the rest of it."""
        if self.role != "assistant" or self.reasoning:
            return self.reasoning, self.content
        thought, _, answer = self.content.rpartition(THOUGHT_END)
        return thought.strip().removeprefix(THOUGHT_START), answer


# A small conversation with every feature. What a template makes of it shows how that template works.
PROBE_TOOL: Tool = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "probe_description",
        "parameters": {"type": "object", "properties": {"probe_key": {"type": "string", "description": "a"}}},
    },
}
PROBE_SYSTEM = Message("system", "probe_system")
PROBE_QUESTION = Message("user", "probe_question")
PROBE_REPLY = Message("assistant", "probe_reply")
PROBE_THOUGHT = PROBE_REPLY._replace(reasoning="probe_thought")
PROBE_CALL = Message("assistant", "", (ToolCall("probe_tool", {"probe_key": "probe_value"}, "call00000"),))
PROBE_RESULT = Message("tool", "probe_result", call_id="call00000", tool_name="probe_tool")
