"""The one decoder for encoder-decoders: outputs for each source, whatever else is in its batch."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache, GenerationConfig, LogitsProcessor, LogitsProcessorList
from transformers.modeling_outputs import BaseModelOutput

from lmkiln.config.commands import DecodingOptions
from lmkiln.data.batching.batch import padded
from lmkiln.data.tokenizers.frames import Frame
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.models.builder import Model
from lmkiln.models.configs import context_of, own_class_of
from lmkiln.models.generation.decoder import only_settings

DEFAULT_BEAMS = 4
Output = tuple[list[int], float | None]  # Ids without the end token, and beam search's score.


class _EndAtOwnLimit(LogitsProcessor):
    """A limit for the whole batch would make an output depend on its neighbours."""

    def __init__(self, limits: torch.Tensor, end_id: int) -> None:
        self._limits, self._end_id = limits, end_id

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        at_limit = (self._limits <= input_ids.shape[1]).repeat_interleave(len(scores) // len(self._limits))
        ending = torch.full_like(scores[0], -torch.inf)
        ending[self._end_id] = 0
        return torch.where(at_limit[:, None], ending, scores)


class _BeamCache(EncoderDecoderCache):
    """A source's beams all hold the same keys for it. Shuffling those at every token can cost more than the model."""

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        self.self_attention_cache.reorder_cache(beam_idx)


def output_limit(context: int, frame: Frame, source: Sequence[int], options: DecodingOptions) -> int:
    most = context - len(frame.prompt) - 1
    return max(1, min(options.max_new_tokens or 3 * len(source) + 10, most))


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
    """For each framed source, its `best` outputs."""
    limits = [output_limit(context_of(model.config), frame, source, options) for source in sources]
    beams = 1 if options.greedy or sampling else max(best, options.beams or DEFAULT_BEAMS)
    inputs = {
        "input_ids": torch.from_numpy(padded(sources, tokenizer.pad_id)),
        "attention_mask": torch.from_numpy(padded([[1] * len(source) for source in sources], 0)),
        "decoder_input_ids": torch.tensor([frame.prompt] * len(sources)),
    }
    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`past_key_values` is deprecated")  # Older versions lack the new name.
        if beams == 1 and not (sampling or options.no_repeat_ngram or own_class_of(model.config)):
            return [[(ids, None)] for ids in _greedy(model.eval(), tokenizer, limits, **inputs)]
        return _search(model.eval(), tokenizer, limits, inputs, options, beams, best, sampling)


def _never_written(model: Model, tokenizer: TextTokenizer) -> list[int]:
    return [*range(tokenizer.size, model.config.vocab_size), *{tokenizer.pad_id} - {tokenizer.end_id}]


def _greedy(
    model: Model,
    tokenizer: TextTokenizer,
    limits: list[int],
    input_ids: Tensor,
    attention_mask: Tensor,
    decoder_input_ids: Tensor,
) -> list[list[int]]:
    """Stock `generate` keeps every row until the last has ended. This drops them as they end."""
    memory = model.get_encoder()(input_ids=input_ids, attention_mask=attention_mask)[0]
    cache, banned = EncoderDecoderCache(DynamicCache(), DynamicCache()), _never_written(model, tokenizer)
    outputs: list[list[int]] = [[] for _ in limits]
    rows, ended = list(range(len(limits))), set[int]()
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
        if 0 < len(going) < 0.85 * len(rows):  # Dropping copies the cache, so it waits for a few.
            rows, kept = [rows[place] for place in going], torch.tensor(going, device=memory.device)
            memory, attention_mask, decoder_input_ids = memory[kept], attention_mask[kept], decoder_input_ids[kept]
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
    device, prompt, end_id = model.device, inputs["decoder_input_ids"][0].tolist(), tokenizer.end_id
    searching = {"length_penalty": options.length_penalty, "early_stopping": False, "output_scores": best > 1}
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
        **(sampling or (searching if beams > 1 else {})),
    )
    with only_settings(model, config):
        result = model.generate(
            **inputs,
            past_key_values=_BeamCache(DynamicCache(), DynamicCache()),
            logits_processor=LogitsProcessorList(
                [_EndAtOwnLimit(torch.tensor(limits, device=device) + len(prompt), end_id)]
            ),
        )
    rows = [row[: row.index(end_id)] if end_id in row else row for row in result.sequences[:, len(prompt) :].tolist()]
    scores = result.sequences_scores.tolist() if beams > 1 and best > 1 else [None] * len(rows)
    outputs = list(zip(rows, scores, strict=True))
    return [outputs[start : start + best] for start in range(0, len(outputs), best)]


def default_generation(tokenizer: TextTokenizer, frame: Frame, context: int) -> GenerationConfig:
    """So that stock `generate`, given nothing else, takes a model's first direction."""
    return GenerationConfig(
        decoder_start_token_id=frame.prompt[0],
        forced_bos_token_id=frame.prompt[1] if len(frame.prompt) > 1 else None,
        eos_token_id=tokenizer.end_id,
        pad_token_id=tokenizer.pad_id,
        num_beams=DEFAULT_BEAMS,
        max_length=min(context, 512),
    )
