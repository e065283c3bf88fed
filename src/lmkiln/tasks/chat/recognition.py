"""Tells whether a file holds conversations."""

from lmkiln.tasks.recognition import Claim, FileSample, Fit

_PROMPTS = ("instruction", "prompt", "question", "query", "user")
_REPLIES = ("response", "output", "completion", "answer", "reply", "assistant")


def recognise(sample: FileSample) -> Claim | None:
    """Goes by the columns alone, so that a fault in the first conversation is still reported as one."""
    if sample.values(sample.column("messages", "conversations", "conversation")):
        return Claim(Fit.PLAIN, "conversations")
    if sample.column(*_PROMPTS) and sample.column(*_REPLIES):
        return Claim(Fit.PLAIN, "prompts with responses")
    has_named_texts = len(sample.asked) == 2 and all(sample.is_text(sample.column(name)) for name in sample.asked)
    return Claim(Fit.POSSIBLE) if has_named_texts or (sample.column("input") and sample.column(*_REPLIES)) else None
