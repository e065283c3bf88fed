"""The one decoder: a continuation for each prompt, whatever else is in its batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from transformers import GenerationConfig, StoppingCriteria, StoppingCriteriaList

from lmkiln.config.commands import GenerateOptions
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.models.builder import Model
from lmkiln.models.configs import context_of, own_class_of

OnToken = Callable[[int], None] | None  # For a single prompt, called with each new token.
_USUAL_BEAMS = 8


class Decoder(Protocol):
    tokenizer: TextTokenizer
    context: int
    stops: set[int]
    chats: bool  # Whether any chat template is meant for it.

    def seed(self, seed: int) -> None: ...

    def extend(
        self, windows: list[list[int]], count: int, options: GenerateOptions, on_token: OnToken
    ) -> list[list[int]]:
        """Up to `count` new ids for each."""


class _Watcher(StoppingCriteria):
    def __init__(self, on_token: Callable[[int], None]) -> None:
        self._on_token = on_token

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        self._on_token(int(input_ids[0, -1]))
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


@contextmanager
def only_settings(model: Model, config: GenerationConfig) -> Iterator[None]:
    """Makes `generate` use this config alone.

    Passed as an argument, it would be filled in from the model's own, which may hold a repetition penalty or a
    least length that the user never asked for.
    """
    own = model.generation_config
    model.generation_config = config
    try:
        yield
    finally:
        model.generation_config = own


class StockDecoder:
    def __init__(self, model: Model, tokenizer: TextTokenizer) -> None:
        self._model, self.tokenizer, self.context = model, tokenizer, context_of(model.config)
        own = model.generation_config.eos_token_id
        self.stops = {
            each for each in (tokenizer.end_id, *(own if isinstance(own, list) else [own])) if each is not None
        }
        self.chats: bool = getattr(model.config, "lmkiln_chats", True)

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    @torch.no_grad()
    def extend(
        self, windows: list[list[int]], count: int, options: GenerateOptions, on_token: OnToken
    ) -> list[list[int]]:
        model, tokenizer, longest = self._model, self.tokenizer, max(map(len, windows))
        is_own = bool(own_class_of(model.config))  # Such a model may know nothing of caches or padding.
        if is_own and len(windows) > 1:
            return [self.extend([window], count, options, None)[0] for window in windows]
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
            eos_token_id=sorted(self.stops),
            pad_token_id=tokenizer.end_id,
            use_cache=not is_own,
            # Rows that only pad the output layer have no text.
            suppress_tokens=list(range(tokenizer.size, model.config.vocab_size)) or None,
            **(sampling if sample else {"length_penalty": options.length_penalty} if beams > 1 else {}),
        )
        with only_settings(model, config):
            output = model.eval().generate(
                input_ids=torch.tensor(ids, device=model.device),
                attention_mask=torch.tensor(mask, device=model.device),
                stopping_criteria=StoppingCriteriaList([_Watcher(on_token)] if on_token else []),
            )
        return list(output[:, longest:].tolist())


@dataclass
class _Text:
    ids: list[int]
    wanted: int  # The length at which it is done.
    first_seen: int = 0


def continue_ids(
    decoder: Decoder, prompts: Sequence[list[int]], options: GenerateOptions, on_token: OnToken = None
) -> list[list[int]]:
    """The new ids. When a text fills the model's context, the model goes on from the later half of it."""
    context = decoder.context
    texts = [
        _Text(list(ids), len(ids) + (options.max_new_tokens or 100), max(0, len(ids) - context + 1)) for ids in prompts
    ]
    while active := [text for text in texts if len(text.ids) < text.wanted]:
        for text in active:
            if len(text.ids) - text.first_seen >= context:
                text.first_seen = len(text.ids) - context // 2
        count = min(min(text.wanted, text.first_seen + context) - len(text.ids) for text in active)
        windows = [text.ids[text.first_seen :] for text in active]
        for text, new in zip(active, decoder.extend(windows, count, options, on_token), strict=True):
            end = next((index for index, token in enumerate(new) if token in decoder.stops), None)
            text.ids += new[:end]
            text.wanted = text.wanted if end is None and new else 0
    return [text.ids[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]


def inputs_at_once(usual: int, beams: int) -> int:
    """Returns a default batch size. It shrinks for a wide search, in which each beam takes an input's memory."""
    return max(1, min(usual, usual * _USUAL_BEAMS // beams))


def seen_ids(decoder: Decoder, prompt: str) -> list[int]:
    """Returns the prompt's ids, but of a long one only the last that fill the context."""
    tokenizer = decoder.tokenizer
    return tokenizer.prompt_ids(tokenizer.end_of(prompt, decoder.context))[-decoder.context :]


def continue_texts(decoder: Decoder, prompts: Sequence[str], options: GenerateOptions) -> list[str]:
    """Each prompt, followed by its continuation."""
    tokenizer = decoder.tokenizer
    encoded = [seen_ids(decoder, prompt) for prompt in prompts]
    results = []
    for prompt, ids, new in zip(prompts, encoded, continue_ids(decoder, encoded, options), strict=True):
        # Decoded alone, a continuation can lose the space before its first word.
        results.append(prompt + tokenizer.decode(ids + new)[len(tokenizer.decode(ids)) :])
    return results
