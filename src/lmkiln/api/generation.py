"""Generates text with a finished model. Torch is imported only once the arguments have been checked."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from lmkiln.api.arguments import Location, files_of_model, open_lines, open_output, resolve_model
from lmkiln.api.display import display
from lmkiln.api.output_lines import write_or_yield
from lmkiln.config.commands import GenerateOptions
from lmkiln.config.loader import build
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter

Prompt = str | Sequence[Mapping[str, Any]]  # Text, or for a chat model a list of messages.


def generate(model: Location, prompt: Prompt | Iterable[Prompt] | None = None, **options: Any) -> Any:
    """Returns a decoder's prompt with its continuation, a chat model's reply, or an encoder-decoder's output.

    For several prompts, or an `input` file, it returns a list of them. With `n_best` or `score`, each is a dict.
    With `output`, they are written there instead, one a line, and the list is empty.
    """
    outputs = list(stream_generated(model, prompt, options))
    return outputs[0] if _is_one_prompt(prompt) and outputs else outputs


def stream_generated(model: Location, prompt: Any, options: dict[str, Any]) -> Iterator[Any]:
    """Yields each of the outputs of `generate` as soon as it is ready."""
    settings = build(GenerateOptions, options)
    place = resolve_model(model, settings.code)
    if (prompt is None) == (settings.input is None):
        raise InputError("Give either a --prompt, or an --input file with one prompt a line.")
    with ExitStack() as stack:
        reporter = Reporter(stack.enter_context(display(live=False)))
        prompts: Iterable[Prompt | None] = [prompt] if _is_one_prompt(prompt) else prompt or []
        if settings.input:
            prompts = (line or None for line in open_lines(settings.input, stack, reporter))
        targets = open_lines(settings.score, stack, reporter) if settings.score else None
        files_read = [settings.input, settings.score, *settings.code, *files_of_model(place)]
        output = open_output(settings.output, stack, files_read)
        from lmkiln.inference import commands_for

        yield from write_or_yield(commands_for(place, reporter).generate(prompts, targets, settings), output)


def open_conversation(model: Location, options: dict[str, Any]) -> Callable[[Prompt, Callable[[str], None]], str]:
    """Returns a function that replies to messages, and passes each piece of the reply to a callback as it comes."""
    settings = build(GenerateOptions, options)
    place = resolve_model(model, settings.code)
    from lmkiln.inference import commands_for

    with display(live=False) as sink:
        reply = commands_for(place, Reporter(sink)).conversation(settings)
    if not reply:
        raise InputError('Give a prompt: --prompt "Once upon", or --input FILE, or lines on standard input.')
    return reply


def _is_one_prompt(prompt: Any) -> bool:
    """Tells a text or one list of messages from a list of prompts."""
    if isinstance(prompt, str):
        return True
    return isinstance(prompt, Sequence) and bool(prompt) and isinstance(prompt[0], Mapping)
