"""Makes batches of pairs: sources in their frames, and targets after their prompts."""

from collections.abc import Iterator, Sequence

import numpy as np

from lmkiln.data.batching.batch import NO_TARGET, Batch
from lmkiln.data.preparing.ragged import Ragged, columns_before, joined
from lmkiln.data.tokenizers.frames import Frame, Pair
from lmkiln.data.tokenizers.tokenizer import TextTokenizer

FrameParts = tuple[Ragged, Ragged, Ragged]  # `before`, `after` and `prompt`, with a row for each pair.


def parts_of_frames(frames: Sequence[Frame]) -> FrameParts:
    before, after, prompt = zip(*((frame.before, frame.after, frame.prompt) for frame in frames), strict=True)
    return Ragged.of(before), Ragged.of(after), Ragged.of(prompt)


def pair_batch(pairs: Sequence[Pair], tokenizer: TextTokenizer, length: int) -> Batch:
    """Returns the batch for pairs that each come with their frame."""
    frames, sources, targets = zip(*pairs, strict=True)
    return framed_batch(parts_of_frames(frames), Ragged.of(sources), Ragged.of(targets), tokenizer, length)


def framed_batch(frames: FrameParts, sources: Ragged, targets: Ragged, tokenizer: TextTokenizer, length: int) -> Batch:
    """Returns padded rows for the encoder and the decoder, with each side cut to `length`."""
    before, after, prompt = frames
    sources = sources.head(np.maximum(1, length - before.lengths - after.lengths))
    inputs, input_lengths = joined([before, sources, after], tokenizer.pad_id)
    decoder_inputs, _ = joined([prompt, targets], tokenizer.pad_id, length)
    # Only the prompt's last token predicts anything.
    unscored = Ragged.repeated([NO_TARGET] * prompt.lengths.max(initial=0), len(prompt)).head(prompt.lengths - 1)
    end = Ragged.repeated([tokenizer.end_id], len(targets))
    labels, label_lengths = joined([unscored, targets, end], NO_TARGET, length)
    extra = {"attention_mask": columns_before(input_lengths, inputs.shape[1]) * 1, "decoder_input_ids": decoder_inputs}
    return Batch(inputs, labels, np.zeros_like(inputs), extra, int(input_lengths.sum() + label_lengths.sum()))


def runs_of(lengths: Sequence[int], tokens: int) -> Iterator[slice]:
    """Cuts sources that are sorted by length into runs of about this many tokens, padding included."""
    start = 0
    for end, length in enumerate(lengths, 1):
        if (end - start) * (length + 1) >= tokens or end == len(lengths):
            yield slice(start, end)
            start = end
