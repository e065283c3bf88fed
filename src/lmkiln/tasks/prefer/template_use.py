"""Decides whether a run's pairs go through a chat template, given the forms in which the data has them."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from lmkiln.data.tokenizers.chat_template import template_of
from lmkiln.data.tokenizers.factory import named_tokenizer
from lmkiln.hub.names import locate
from lmkiln.tasks.prefer.options import PreferOptions
from lmkiln.util.events import Reporter
from lmkiln.util.files import read_json


class TemplateUse(NamedTuple):
    for_text: bool  # For prompts that are plain text. Messages always need it, and whole texts never get it.
    at_all: bool
    base_chats: bool


def template_use(options: PreferOptions, forms: Collection[str], reporter: Reporter) -> TemplateUse:
    """By default, text is trained on as `lmkiln generate` would give it to the model."""
    base_chats = _base_chats(options, reporter)
    for_text = options.chat
    if for_text is None:
        for_text = base_chats or "messages" in forms or not options.base
    return TemplateUse(for_text, "messages" in forms or ("text" in forms and for_text), base_chats)


def _base_chats(options: PreferOptions, reporter: Reporter) -> bool:
    if not options.base or not template_of(named_tokenizer(options.named_tokenizer or options.base, reporter).folder):
        return False
    config = Path(locate(options.base, "model")) / "config.json"
    return not config.exists() or bool(read_json(config).get("lmkiln_chats", True))


def explain(use: TemplateUse, options: PreferOptions, forms: Collection[str], reporter: Reporter) -> None:
    """Tells the user how text is read, and of a model that is not ready for preferences."""
    if "text" in forms and options.chat is None:
        if use.for_text:
            reporter.say("Prompts that are plain text go through the chat template. --no-chat has them continued.")
        else:
            reporter.say("Prompts that are plain text are continued as they are. --chat gives them a chat template.")
    if not options.base or (use.at_all and not use.base_chats):
        model = "--base has not been trained to chat" if options.base else "With no --base, the model is new"
        reporter.notice(
            f"{model}. It will learn which of two replies is better, but hardly how to write one.\n"
            "Give a chat model as --base. `lmkiln train chat` makes one."
        )
