"""The one decoder for encoder-decoders: outputs for each source, whatever else is in its batch."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache, GenerationConfig, LogitsProcessor, LogitsProcessorList

from lmkiln.config.commands import DecodingOptions
from lmkiln.data.framing import Frame
from lmkiln.data.rows import padded
from lmkiln.data.tokenizer import TextTokenizer
from lmkiln.models.building import Model
from lmkiln.models.configs import context_of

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
    device, prompt, end_id = model.device, frame.prompt, tokenizer.end_id
    limits = [output_limit(context_of(model.config), frame, source, options) for source in sources]
    beams = 1 if options.greedy or sampling else max(best, options.beams or DEFAULT_BEAMS)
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
        suppress_tokens=[*range(tokenizer.size, model.config.vocab_size), *{tokenizer.pad_id} - {end_id}] or None,
        return_dict_in_generate=True,
        **(sampling or (searching if beams > 1 else {})),
    )
    # What the model's own settings would fill in, such as a published summariser's least length, stays out.
    own, model.generation_config = model.generation_config, config
    try:
        result = model.eval().generate(
            input_ids=torch.from_numpy(padded(sources, tokenizer.pad_id)).to(device),
            attention_mask=torch.from_numpy(padded([[1] * len(source) for source in sources], 0)).to(device),
            decoder_input_ids=torch.tensor([prompt] * len(sources), device=device),
            past_key_values=_BeamCache(DynamicCache(), DynamicCache()),
            logits_processor=LogitsProcessorList(
                [_EndAtOwnLimit(torch.tensor(limits, device=device) + len(prompt), end_id)]
            ),
        )
    finally:
        model.generation_config = own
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
