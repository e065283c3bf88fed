"""The one decoder: a continuation for each prompt, whatever else is in its batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from transformers import GenerationConfig

from lmkiln.config.commands import GenerateOptions
from lmkiln.data.tokenizer import TextTokenizer
from lmkiln.models.building import Model
from lmkiln.models.configs import context_of


@dataclass
class _Text:
    ids: list[int]
    wanted: int  # The length at which it is done.
    first_seen: int = 0


def continue_ids(
    model: Model, tokenizer: TextTokenizer, prompts: Sequence[list[int]], options: GenerateOptions
) -> list[list[int]]:
    """The new ids. When a text fills the model's context, the model goes on from the later half of it."""
    context = context_of(model.config)
    texts = [
        _Text(list(ids), len(ids) + (options.max_new_tokens or 100), max(0, len(ids) - context + 1)) for ids in prompts
    ]
    stops = model.generation_config.eos_token_id
    stops = {tokenizer.end_id, *(stops if isinstance(stops, list) else [stops])} - {None}
    while active := [text for text in texts if len(text.ids) < text.wanted]:
        for text in active:
            if len(text.ids) - text.first_seen >= context:
                text.first_seen = len(text.ids) - context // 2
        count = min(min(text.wanted, text.first_seen + context) - len(text.ids) for text in active)
        windows = [text.ids[text.first_seen :] for text in active]
        for text, new in zip(active, _generate(model, tokenizer, windows, count, stops, options), strict=True):
            end = next((index for index, token in enumerate(new) if token in stops), None)
            text.ids += new[:end]
            text.wanted = text.wanted if end is None else 0
    return [text.ids[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]


@torch.no_grad()
def _generate(
    model: Model,
    tokenizer: TextTokenizer,
    windows: list[list[int]],
    count: int,
    stops: set[int],
    options: GenerateOptions,
) -> list[list[int]]:
    longest = max(map(len, windows))
    ids = [[tokenizer.end_id] * (longest - len(window)) + window for window in windows]
    mask = [[0] * (longest - len(window)) + [1] * len(window) for window in windows]
    sampling = {"temperature": options.temperature, "top_k": options.top_k, "top_p": options.top_p}
    beams = 1 if options.greedy else options.beams or 1
    sample = not options.greedy and options.temperature > 0 and beams == 1
    config = GenerationConfig(
        max_new_tokens=count,
        do_sample=sample,
        num_beams=beams,
        no_repeat_ngram_size=options.no_repeat_ngram,
        eos_token_id=sorted(stops),
        pad_token_id=tokenizer.end_id,
        # Rows that only pad the output layer have no text.
        suppress_tokens=list(range(tokenizer.size, model.config.vocab_size)) or None,
        **(sampling if sample else {"length_penalty": options.length_penalty} if beams > 1 else {}),
    )
    output = model.eval().generate(
        input_ids=torch.tensor(ids, device=model.device),
        attention_mask=torch.tensor(mask, device=model.device),
        generation_config=config,
    )
    return list(output[:, longest:].tolist())


def continue_texts(
    model: Model, tokenizer: TextTokenizer, prompts: Sequence[str], options: GenerateOptions
) -> list[str]:
    """Each prompt, followed by its continuation."""
    encoded = [tokenizer.prompt_ids(prompt) for prompt in prompts]
    results = []
    for prompt, ids, new in zip(prompts, encoded, continue_ids(model, tokenizer, encoded, options), strict=True):
        # Decoded alone, a continuation can lose the space before its first word.
        results.append(prompt + tokenizer.decode(ids + new)[len(tokenizer.decode(ids)) :])
    return results
