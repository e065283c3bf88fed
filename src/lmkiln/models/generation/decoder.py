"""Continues prompts with a decoder. A continuation doesn't depend on what else is in its batch."""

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

# It is called with a prompt's number and each of its new tokens. That text ends if it returns True.
OnToken = Callable[[int, int], bool | None] | None
_USUAL_BEAMS = 8  # The default batch sizes leave memory for this many.
DEFAULT_NEW_TOKENS = 100


class Decoder(Protocol):
    """What generating needs of a model, which is a stock one or an export."""

    tokenizer: TextTokenizer
    context: int
    stops: set[int]  # The ids that end a text.
    chats: bool  # Whether any chat template is meant for it.

    def seed(self, seed: int) -> None: ...

    def extend(
        self, windows: list[list[int]], count: int, options: GenerateOptions, on_token: OnToken
    ) -> list[list[int]]:
        """Returns up to `count` new ids for each window, which is the part of a text that the model sees."""


def search_of(options: GenerateOptions) -> tuple[int, bool]:
    """Returns the number of beams that a decoder uses, and whether it samples."""
    if options.greedy:
        return 1, False
    beams = options.beams or 1
    return beams, options.temperature > 0 and beams == 1


class _TokenCallback(StoppingCriteria):
    """Passes on each new token, and stops a text if it is told to."""

    def __init__(self, on_token: Callable[[int, int], bool | None]) -> None:
        self._on_token = on_token

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        stops = [bool(self._on_token(row, token)) for row, token in enumerate(input_ids[:, -1].tolist())]
        return torch.tensor(stops, device=input_ids.device)


def for_rows(on_token: OnToken, rows: Sequence[int]) -> OnToken:
    """Returns the callback for a batch that holds only these of the prompts."""
    return (lambda row, token: on_token(rows[row], token)) if on_token else None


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
    """Generates with transformers' `generate`."""

    def __init__(self, model: Model, tokenizer: TextTokenizer) -> None:
        self._model = model
        self.tokenizer = tokenizer
        self.context = context_of(model.config)
        own_stops = model.generation_config.eos_token_id
        if not isinstance(own_stops, list):
            own_stops = [own_stops]
        self.stops = {each for each in (tokenizer.end_id, *own_stops) if each is not None}
        self.chats: bool = getattr(model.config, "lmkiln_chats", True)

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    @torch.no_grad()
    def extend(
        self, windows: list[list[int]], count: int, options: GenerateOptions, on_token: OnToken
    ) -> list[list[int]]:
        model = self._model
        tokenizer = self.tokenizer
        longest = max(map(len, windows))
        is_own = bool(own_class_of(model.config))  # Such a model may know nothing of caches or padding.
        if is_own and len(windows) > 1:
            return [self.extend([x], count, options, for_rows(on_token, [row]))[0] for row, x in enumerate(windows)]
        # Padding is penalised like any token, so it must be one that the text has anyway.
        pads = [tokenizer.end_id if options.repetition_penalty == 1 else window[0] for window in windows]
        ids = [[pad] * (longest - len(window)) + window for pad, window in zip(pads, windows, strict=True)]
        mask = [[0] * (longest - len(window)) + [1] * len(window) for window in windows]
        beams, samples = search_of(options)
        settings: dict[str, Any] = {}
        if samples:
            settings = options.model_dump(include={"temperature", "top_k", "top_p"})
        elif beams > 1:
            settings = {"length_penalty": options.length_penalty}
        config = GenerationConfig(
            max_new_tokens=count,
            do_sample=samples,
            num_beams=beams,
            no_repeat_ngram_size=options.no_repeat_ngram,
            repetition_penalty=options.repetition_penalty,
            eos_token_id=sorted(self.stops),
            pad_token_id=tokenizer.end_id,
            use_cache=not is_own,
            # Rows that only pad the output layer have no text.
            suppress_tokens=list(range(tokenizer.size, model.config.vocab_size)) or None,
            **settings,
        )
        with only_settings(model, config):
            output = (model.eval() if model.training else model).generate(
                input_ids=torch.tensor(ids, device=model.device),
                attention_mask=torch.tensor(mask, device=model.device),
                stopping_criteria=StoppingCriteriaList([_TokenCallback(on_token)] if on_token else []),
            )
        return list(output[:, longest:].tolist())


@dataclass
class _Text:
    ids: list[int]
    wanted: int  # The length at which it is done.
    first_seen: int  # Where the model's window starts.


def continue_ids(
    decoder: Decoder, prompts: Sequence[list[int]], options: GenerateOptions, on_token: OnToken = None
) -> list[list[int]]:
    """Returns each prompt's new ids. When a text fills the context, the model goes on from the later half of it."""
    context = decoder.context
    new_tokens = options.max_new_tokens or DEFAULT_NEW_TOKENS
    texts = [_Text(list(ids), len(ids) + new_tokens, max(0, len(ids) - context + 1)) for ids in prompts]
    stopped = set()

    def watch(row: int, token: int) -> bool:
        if on_token and on_token(row, token):
            stopped.add(row)
        return row in stopped

    while rows := [row for row, text in enumerate(texts) if len(text.ids) < text.wanted and row not in stopped]:
        active = [texts[row] for row in rows]
        for text in active:
            if len(text.ids) - text.first_seen >= context:
                text.first_seen = len(text.ids) - context // 2
        count = min(min(text.wanted, text.first_seen + context) - len(text.ids) for text in active)
        windows = [text.ids[text.first_seen :] for text in active]
        extended = decoder.extend(windows, count, options, for_rows(watch if on_token else None, rows))
        for text, new in zip(active, extended, strict=True):
            end = next((index for index, token in enumerate(new) if token in decoder.stops), None)
            text.ids += new[:end]
            if end is not None or not new:
                text.wanted = len(text.ids)
    return [text.ids[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]


def inputs_at_once(usual: int, beams: int) -> int:
    """Returns a default batch size. It shrinks for a wide search, in which each beam takes an input's memory."""
    return max(1, min(usual, usual * _USUAL_BEAMS // beams))


def seen_ids(decoder: Decoder, prompt: str) -> list[int]:
    """Returns the prompt's ids, but of a long one only the last that fill the context."""
    tokenizer = decoder.tokenizer
    return tokenizer.prompt_ids(tokenizer.end_of(prompt, decoder.context))[-decoder.context :]


def continue_texts(decoder: Decoder, prompts: Sequence[str], options: GenerateOptions) -> list[str]:
    """Returns each prompt, followed by its continuation."""
    tokenizer = decoder.tokenizer
    encoded = [seen_ids(decoder, prompt) for prompt in prompts]
    results = []
    for prompt, ids, new in zip(prompts, encoded, continue_ids(decoder, encoded, options), strict=True):
        # Decoded alone, a continuation can lose the space before its first word.
        results.append(prompt + tokenizer.decode(ids + new)[len(tokenizer.decode(ids)) :])
    return results
