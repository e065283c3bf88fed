"""One output for each prompt, in order, for any number of prompts."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch

from lmkiln.config.commands import GenerateOptions
from lmkiln.config.loading import flag
from lmkiln.errors import InputError
from lmkiln.events import Reporter
from lmkiln.inference.converting import Converter
from lmkiln.inference.loading import load, role_at
from lmkiln.models.building import quiet_transformers
from lmkiln.models.configs import context_of
from lmkiln.models.decoding import continue_texts

_FOR_ENCODER_DECODERS = ("source_language", "target_language", "prefix", "n_best", "score")


def generate(
    place: str,
    prompts: Iterable[str | None],
    targets: Iterable[str] | None,
    options: GenerateOptions,
    reporter: Reporter,
) -> Iterator[Any]:
    """A prompt of None, which stands for an empty line, gives an empty output."""
    if role_at(place) == "seq2seq":
        converter = Converter(place, options, reporter)
        _seed(options)
        return converter.answer(prompts, targets, options)
    given = [name for name in _FOR_ENCODER_DECODERS if getattr(options, name) not in (None, 1)]
    if given := given + [f"control.{name}" for name in options.control.values()]:
        raise InputError(f"{flag(given[0])} is for an encoder-decoder, which {place} is not. Leave it out.")
    return _continue(place, prompts, options, reporter)


def _seed(options: GenerateOptions) -> None:
    if options.seed is not None:
        torch.manual_seed(options.seed)
    else:
        torch.seed()


def _continue(place: str, prompts: Iterable[str | None], options: GenerateOptions, reporter: Reporter) -> Iterator[str]:
    model, tokenizer = load(place, "decoder", options.device, reporter)
    _seed(options)
    context, remaining, cut = context_of(model.config), iter(prompts), 0
    while batch := list(islice(remaining, options.batch_size or 16)):
        texts = [prompt for prompt in batch if prompt is not None]
        cut += sum(len(tokenizer.prompt_ids(text)) >= context for text in texts)
        with quiet_transformers():
            outputs = iter(continue_texts(model, tokenizer, texts, options))
        yield from ("" if prompt is None else next(outputs) for prompt in batch)
    if cut:
        reporter.notice(f"Prompts longer than the context of {context} tokens: {cut}. The model saw only their ends.")
