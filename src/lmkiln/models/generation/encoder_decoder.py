"""Writes outputs with an encoder-decoder. An output doesn't depend on what else is in its batch."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import (
    DynamicCache,
    EncoderDecoderCache,
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
)
from transformers.modeling_outputs import BaseModelOutput

from lmkiln.config.commands import DecodingOptions
from lmkiln.data.batching.batch import padded
from lmkiln.data.tokenizers.frames import Frame
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.models.builder import Model
from lmkiln.models.configs import context_of, own_class_of
from lmkiln.models.generation.decoder import only_settings

DEFAULT_BEAMS = 4  # As in Vaswani et al. (2017).
# An estimate: dropping the rows that have ended copies the cache, so it waits until only this share is left.
_SHARE_LEFT_TO_DROP = 0.85
Output = tuple[list[int], float | None]  # Ids without the end token, and beam search's score.


class _EndAtOwnLimit(LogitsProcessor):
    """Ends each output at its own limit. One for the whole batch would make an output depend on its neighbours."""

    def __init__(self, limits: torch.Tensor, end_id: int) -> None:
        self._limits = limits
        self._end_id = end_id

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        at_limit = (self._limits <= input_ids.shape[1]).repeat_interleave(len(scores) // len(self._limits))
        ending = torch.full_like(scores[0], -torch.inf)
        ending[self._end_id] = 0
        return torch.where(at_limit[:, None], ending, scores)


class _BeamCache(EncoderDecoderCache):
    """Reorders only the self-attention cache.

    A source's beams all hold the same keys for it. Shuffling those at every token can cost more than the model.
    """

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        self.self_attention_cache.reorder_cache(beam_idx)


def output_limit(context: int, frame: Frame, source: Sequence[int], options: DecodingOptions) -> int:
    """Returns the most tokens that this source's output may have."""
    most = context - len(frame.prompt) - 1
    return max(1, min(options.max_new_tokens or 3 * len(source) + frame.spare_tokens, most))


def beams_for(options: DecodingOptions, best: int, sampling: dict[str, Any] | None) -> int:
    """Returns the number of beams that it takes to find the `best` outputs."""
    return 1 if options.greedy or sampling else max(best, options.beams or DEFAULT_BEAMS)


@torch.no_grad()
def translate_ids(
    model: Model,
    tokenizer: TextTokenizer,
    frame: Frame,
    sources: Sequence[list[int]],
    options: DecodingOptions,
    best: int = 1,
    sampling: dict[str, Any] | None = None,
) -> list[list[Output]]:
    """Returns the `best` outputs of each source, which is already in its frame."""
    limits = [output_limit(context_of(model.config), frame, source, options) for source in sources]
    beams = beams_for(options, best, sampling)
    inputs = {
        "input_ids": torch.from_numpy(padded(sources, tokenizer.pad_id)),
        "attention_mask": torch.from_numpy(padded([[1] * len(source) for source in sources], 0)),
        "decoder_input_ids": torch.tensor([frame.prompt] * len(sources)),
    }
    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`past_key_values` is deprecated")  # Older versions lack the new name.
        avoids_repeats = options.no_repeat_ngram or options.repetition_penalty != 1
        if beams == 1 and not (sampling or avoids_repeats or own_class_of(model.config)):
            return [[(ids, None)] for ids in _greedy(model.eval(), tokenizer, limits, **inputs)]
        return _search(model.eval(), tokenizer, limits, inputs, options, beams, best, sampling)


def _never_written(model: Model, tokenizer: TextTokenizer) -> list[int]:
    """Returns the ids that no output may hold: padding, and the output layer's rows that have no token."""
    ids = list(range(tokenizer.size, model.config.vocab_size))
    if tokenizer.pad_id != tokenizer.end_id:
        ids.append(tokenizer.pad_id)
    return ids


def _greedy(
    model: Model,
    tokenizer: TextTokenizer,
    limits: list[int],
    input_ids: Tensor,
    attention_mask: Tensor,
    decoder_input_ids: Tensor,
) -> list[list[int]]:
    """Decodes greedily, and drops rows as they end. Stock `generate` keeps every row until the last has ended."""
    memory = model.get_encoder()(input_ids=input_ids, attention_mask=attention_mask)[0]
    cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
    banned = _never_written(model, tokenizer)
    outputs: list[list[int]] = [[] for _ in limits]
    rows = list(range(len(limits)))  # The sources that are still in the batch.
    ended: set[int] = set()
    while len(ended) < len(limits):
        logits = model(
            encoder_outputs=BaseModelOutput(memory),
            attention_mask=attention_mask,
            decoder_input_ids=decoder_input_ids,
            past_key_values=cache,
            use_cache=True,
        ).logits[:, -1]
        logits[:, banned] = -torch.inf
        decoder_input_ids = logits.argmax(1, keepdim=True)
        for row, (token,) in zip(rows, decoder_input_ids.tolist(), strict=True):
            if row not in ended and token != tokenizer.end_id:
                outputs[row].append(token)
            if token == tokenizer.end_id or len(outputs[row]) == limits[row]:
                ended.add(row)
        going = [place for place, row in enumerate(rows) if row not in ended]
        if 0 < len(going) < _SHARE_LEFT_TO_DROP * len(rows):
            rows = [rows[place] for place in going]
            kept = torch.tensor(going, device=memory.device)
            memory = memory[kept]
            attention_mask = attention_mask[kept]
            decoder_input_ids = decoder_input_ids[kept]
            cache.batch_select_indices(kept)
    return outputs


def _search(
    model: Model,
    tokenizer: TextTokenizer,
    limits: list[int],
    inputs: dict[str, Tensor],
    options: DecodingOptions,
    beams: int,
    best: int,
    sampling: dict[str, Any] | None,
) -> list[list[Output]]:
    """Decodes with stock `generate`, which has beam search, sampling and bans on repeats."""
    prompt = inputs["decoder_input_ids"][0].tolist()
    end_id = tokenizer.end_id
    settings = sampling or {}
    if beams > 1:
        settings = {"length_penalty": options.length_penalty, "early_stopping": False, "output_scores": best > 1}
    config = GenerationConfig(
        max_new_tokens=max(limits) + 1,
        num_beams=beams,
        num_return_sequences=best,
        do_sample=bool(sampling),
        no_repeat_ngram_size=options.no_repeat_ngram,
        min_length=0,
        decoder_start_token_id=prompt[0],
        eos_token_id=end_id,
        pad_token_id=tokenizer.pad_id,
        suppress_tokens=_never_written(model, tokenizer) or None,
        return_dict_in_generate=True,
        **settings,
    )
    end_at_limit = _EndAtOwnLimit(torch.tensor(limits, device=model.device) + len(prompt), end_id)
    processors: list[LogitsProcessor] = [end_at_limit]
    if options.repetition_penalty != 1:  # A prompt may open with the end token, which must not be held against it.
        processors.insert(0, RepetitionPenaltyLogitsProcessor(options.repetition_penalty, len(prompt)))
    with only_settings(model, config):
        result = model.generate(
            **inputs,
            past_key_values=_BeamCache(DynamicCache(), DynamicCache()),
            logits_processor=LogitsProcessorList(processors),
        )
    rows = [row[: row.index(end_id)] if end_id in row else row for row in result.sequences[:, len(prompt) :].tolist()]
    scores = result.sequences_scores.tolist() if beams > 1 and best > 1 else [None] * len(rows)
    outputs = list(zip(rows, scores, strict=True))
    return [outputs[start : start + best] for start in range(0, len(outputs), best)]


def default_generation(tokenizer: TextTokenizer, frame: Frame, context: int) -> GenerationConfig:
    """Returns the settings under which stock `generate`, given nothing else, takes this frame's direction."""
    return GenerationConfig(
        decoder_start_token_id=frame.prompt[0],
        forced_bos_token_id=frame.prompt[1] if len(frame.prompt) > 1 else None,
        eos_token_id=tokenizer.end_id,
        pad_token_id=tokenizer.pad_id,
        num_beams=DEFAULT_BEAMS,
        max_length=min(context, 512),
    )
