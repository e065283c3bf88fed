"""Generates text with a finished model. Torch is imported only once the arguments have been checked."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any

from lmkiln.api.arguments import Data, Location, files_of_model, held, open_lines, open_output, resolve_model
from lmkiln.api.display import display
from lmkiln.api.output_lines import write_or_yield
from lmkiln.config.commands import GenerateOptions
from lmkiln.config.loader import build
from lmkiln.data.reading.columns import listed
from lmkiln.data.reading.in_memory import is_table, peeked, plain, rows_of
from lmkiln.inference.held_model import HeldModel
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter

Prompt = str | Sequence[Mapping[str, Any]]  # Text, or for a chat model a list of messages.
_PROMPT_COLUMNS = ("prompt", "messages", "source", "text")


def generate(model: Location | HeldModel, prompt: Prompt | Data = None, **options: Any) -> Any:
    """Returns a decoder's prompt with its continuation, a chat model's reply, or an encoder-decoder's output.

    For several prompts, or an `input` file, it returns a list of them. With `n_best` or `score`, each is a dict.
    With `output`, they are written there instead, one a line, and the list is empty.
    """
    outputs = list(stream_generated(model, prompt, options))
    return outputs[0] if _is_one_prompt(prompt) and outputs else outputs


def stream_generated(model: Location | HeldModel, prompt: Any, options: dict[str, Any]) -> Iterator[Any]:
    """Yields each of the outputs of `generate` as soon as it is ready."""
    settings = build(GenerateOptions, options)
    found = held(model, settings.code)
    if (prompt is None) == (settings.input is None):
        raise InputError("Give either a --prompt, or an --input file with one prompt a line.")
    with ExitStack() as stack:
        reporter = Reporter(stack.enter_context(display(live=False)))
        prompts: Iterable[Prompt | None] = [prompt] if _is_one_prompt(prompt) else _prompts_in(prompt)
        if settings.input:
            prompts = (line or None for line in open_lines(settings.input, stack, reporter))
        targets = open_lines(settings.score, stack, reporter) if settings.score else None
        files_read = [settings.input, settings.score, *settings.code]
        output = open_output(settings.output, stack, chain(files_read, files_of_model(found.place)))
        from lmkiln.inference.finders import commands_for

        commands = found.commands(commands_for, reporter)
        yield from write_or_yield(commands.generate(prompts, targets, settings), output)


def open_conversation(model: Location, options: dict[str, Any]) -> Callable[[Prompt, Callable[[str], None]], str]:
    """Returns a function that replies to messages, and passes each piece of the reply to a callback as it comes."""
    settings = build(GenerateOptions, options)
    place = resolve_model(model, settings.code)
    from lmkiln.inference.finders import commands_for

    with display(live=False) as sink:
        reply = commands_for(place, Reporter(sink)).conversation(settings)
    if not reply:
        raise InputError('Give a prompt: --prompt "Once upon", or --input FILE, or lines on standard input.')
    return reply


def _is_one_prompt(prompt: Any) -> bool:
    """Tells a text or one list of messages from a list of prompts."""
    if isinstance(prompt, str):
        return True
    first = prompt[0] if isinstance(prompt, Sequence) and len(prompt) else None
    return isinstance(first, Mapping) and not first.keys() & {"prompt", "messages"} and set(first) != {"text"}


def _prompts_in(data: Data) -> Iterator[Prompt | None]:
    """Yields each item of a list or series, or the prompt in each row of a table. A missing one is None."""
    if data is None:
        return
    for number, item in enumerate(rows_of(data) if is_table(data) else map(plain, peeked(data)[1]), 1):
        if isinstance(item, dict):
            names = list(item) if len(item) == 1 else [name for name in _PROMPT_COLUMNS if name in item]
            if not names:
                raise InputError(f"No column plainly holds the prompts. {listed(list(item))} Give that column alone.")
            item = item[names[0]]
        if not isinstance(item, str | list | None):
            raise InputError(f"Prompt {number} is {str(item)[:40]}, which is neither text nor a list of messages.")
        yield item
