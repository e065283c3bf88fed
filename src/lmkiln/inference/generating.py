"""One output for each prompt, in order, for any number of prompts."""

from collections.abc import Iterable, Iterator
from itertools import islice

import torch

from lmkiln.config.options import GenerateOptions
from lmkiln.events import Reporter
from lmkiln.inference.loading import load
from lmkiln.models.building import quiet_transformers
from lmkiln.models.configs import context_of
from lmkiln.models.decoding import continue_texts


def generate(place: str, prompts: Iterable[str | None], options: GenerateOptions, reporter: Reporter) -> Iterator[str]:
    """A prompt of None, which stands for an empty line, gives an empty output."""
    model, tokenizer = load(place, "decoder", options.device, reporter)
    if options.seed is not None:
        torch.manual_seed(options.seed)
    else:
        torch.seed()
    context, remaining, cut = context_of(model.config), iter(prompts), 0
    while batch := list(islice(remaining, options.batch_size)):
        texts = [prompt for prompt in batch if prompt is not None]
        cut += sum(len(tokenizer.prompt_ids(text)) >= context for text in texts)
        with quiet_transformers():
            outputs = iter(continue_texts(model, tokenizer, texts, options))
        yield from ("" if prompt is None else next(outputs) for prompt in batch)
    if cut:
        reporter.notice(f"Prompts longer than the context of {context} tokens: {cut}. The model saw only their ends.")
