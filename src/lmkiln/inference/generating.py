"""One output for each prompt, in order, for any number of prompts."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from lmkiln.config.commands import GenerateOptions
from lmkiln.config.loading import flag
from lmkiln.data.chat_format import template_of
from lmkiln.data.cutting import portions
from lmkiln.errors import InputError
from lmkiln.events import Reporter
from lmkiln.inference.chatting import Prompt, Replier
from lmkiln.inference.converting import Converter
from lmkiln.inference.exported import ExportedDecoder, Facts
from lmkiln.inference.loading import load, role_at
from lmkiln.models.building import quiet_transformers
from lmkiln.models.decoding import Decoder, StockDecoder, continue_texts, inputs_at_once, seen_ids

_FOR_ENCODER_DECODERS = ("source_language", "target_language", "prefix", "n_best", "score")


def generate(
    place: str,
    prompts: Iterable[Prompt | None],
    targets: Iterable[str] | None,
    options: GenerateOptions,
    reporter: Reporter,
) -> Iterator[Any]:
    """A prompt of None, which stands for an empty line, gives an empty output."""
    if role_at(place) == "seq2seq":
        if options.chat or options.system is not None:
            raise InputError(f"--chat and --system are for a decoder, which {place} is not. Leave them out.")
        converter = Converter(place, options, reporter)
        converter.translator.seed(_seed(options))
        return converter.answer(map(_plain, prompts), targets, options)
    return _continue(*open_decoder(place, options, reporter), prompts, options, reporter)


def open_decoder(place: str, options: GenerateOptions, reporter: Reporter) -> tuple[Decoder, Replier | None]:
    given = [name for name in _FOR_ENCODER_DECODERS if getattr(options, name) not in (None, 1)]
    if given := given + [f"control.{name}" for name in options.control.values()]:
        raise InputError(f"{flag(given[0])} is for an encoder-decoder, which {place} is not. Leave it out.")
    decoder: Decoder = (
        ExportedDecoder(Path(place), options.device, reporter)
        if Facts.at(place)
        else StockDecoder(*load(place, "decoder", options.device, reporter))
    )
    decoder.seed(_seed(options))
    has_template = bool(template_of(decoder.tokenizer.folder))
    chats = (has_template and decoder.chats) or options.system is not None if options.chat is None else options.chat
    if chats and not has_template:
        raise InputError("This model has no chat template. Leave out --chat and --system, or see `lmkiln train chat`.")
    return decoder, Replier(decoder, options) if chats else None


def _seed(options: GenerateOptions) -> int:
    return torch.seed() if options.seed is None else options.seed


def _plain(prompt: Prompt | None) -> str | None:
    if prompt is None or isinstance(prompt, str):
        return prompt
    raise InputError("Only a chat model takes a list of messages. Give this one plain text.")


def _continue(
    decoder: Decoder,
    replier: Replier | None,
    prompts: Iterable[Prompt | None],
    options: GenerateOptions,
    reporter: Reporter,
) -> Iterator[str]:
    cut = 0
    size = options.batch_size or inputs_at_once(16, options.beams or 1)
    for batch in portions(prompts, size, lambda prompt: len(prompt or "")):
        given = [prompt for prompt in batch if prompt is not None]
        texts = [] if replier else [_plain(prompt) or "" for prompt in given]
        cut += sum(len(seen_ids(decoder, text)) >= decoder.context for text in texts)
        with quiet_transformers():
            outputs = iter(replier.replies(given) if replier else continue_texts(decoder, texts, options))
        yield from ("" if prompt is None else next(outputs) for prompt in batch)
    if cut := replier.cut_prompts if replier else cut:
        reporter.notice(
            f"Prompts longer than the context of {decoder.context} tokens: {cut}. The model saw only their ends."
        )
