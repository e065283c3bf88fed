"""How likely a language model finds some words after a context."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from lmkiln.config.plan import Setup
from lmkiln.data.batching.batch import NO_TARGET, Batch, padded
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.models.builder import Model
from lmkiln.models.forward.encoder import encoder_loss
from lmkiln.tasks.questions.layouts import Prompt

# These bound the memory of a pass.
_MOST_LOGITS = 2**26
_MOST_TOKENS = 4096


class Scored(NamedTuple):
    """A text's ids, of which the last `targets` are scored."""

    ids: list[int]
    targets: int


def scored_together(tokenizer: TextTokenizer, prompt: Prompt, length: int, opens: bool) -> Scored:
    """Tokenizes the two parts as one text, as lm-evaluation-harness does. One that is too long loses its start.

    With `opens`, there is a token before the first that is scored, as a decoder needs.
    """
    context, words = prompt
    words = tokenizer.end_of(context[len(context.rstrip()) :] + words, length + 1)
    context = tokenizer.end_of(context.rstrip(), length + 1)
    before, whole = tokenizer.ids([context, context + words])
    own = whole[len(before) :]
    return _cut(tokenizer.prompt_ids(context) if opens else before, own, length, opens)


def scored_apart(tokenizer: TextTokenizer, prompt: Prompt, length: int) -> Scored:
    """Tokenizes each part by itself, as llm.c does."""
    context, words = (tokenizer.end_of(part, length + 1) for part in prompt)
    return _cut(tokenizer.prompt_ids(context), tokenizer.ids([words])[0], length, opens=True)


def _cut(before: list[int], own: list[int], length: int, opens: bool) -> Scored:
    return Scored((before + own)[-length - opens :], min(len(own), length))


@torch.no_grad()
def log_likelihoods(model: Model, pad_id: int, texts: Sequence[Scored], on_pass: Callable[[], None]) -> list[float]:
    """Returns a decoder's summed log probability of each text's scored tokens."""
    results = [0.0] * len(texts)
    most = min(_MOST_TOKENS, _MOST_LOGITS // model.config.vocab_size)
    for numbers in _batches({n: len(text.ids) for n, text in enumerate(texts) if text.targets}, most):
        rows = [texts[number] for number in numbers]
        inputs = padded([ids[:-1] for ids, _ in rows], pad_id)
        labels = padded([[NO_TARGET] * (len(ids) - 1 - count) + ids[-count:] for ids, count in rows], NO_TARGET)
        targets = torch.from_numpy(labels).to(model.device)
        logits = model(input_ids=torch.from_numpy(inputs).to(model.device), use_cache=False).logits
        is_scored = targets != NO_TARGET
        losses = torch.zeros(targets.shape, device=model.device)
        losses[is_scored] = F.cross_entropy(logits[is_scored].float(), targets[is_scored], reduction="none")
        for number, loss in zip(numbers, losses.sum(1).tolist(), strict=True):
            results[number] = -loss
        on_pass()
    return results


@torch.no_grad()
def pseudo_log_likelihoods(
    model: Model, tokenizer: TextTokenizer, texts: Sequence[Scored], on_pass: Callable[[], None]
) -> list[float]:
    """Returns an encoder's: each scored token is masked in turn, as in Salazar et al. (2020)."""
    template = tokenizer.single
    objective = encoder_loss(model, Setup()).eval()
    rows = [[*template.opening, *text.ids, *template.closing] for text in texts]
    ends = [len(row) - len(template.closing) for row in rows]
    masks = [(n, place) for n, text in enumerate(texts) for place in range(ends[n] - text.targets, ends[n])]
    results = [0.0] * len(texts)
    for chosen in _batches({index: len(rows[number]) for index, (number, _) in enumerate(masks)}, _MOST_TOKENS):
        numbers, places = map(list, zip(*(masks[index] for index in chosen), strict=True))
        ids = padded([rows[number] for number in numbers], tokenizer.pad_id)
        real = padded([[1] * len(rows[number]) for number in numbers], 0)
        masked = np.arange(len(ids)), np.array(places)
        labels = np.full_like(ids, NO_TARGET)
        labels[masked] = ids[masked]
        ids[masked] = tokenizer.mask_id
        starts = np.where(real, 0, real.sum(1, keepdims=True))
        logits = objective.logits(Batch(ids, labels, starts, {"attention_mask": real})).float()
        losses = F.cross_entropy(logits, torch.from_numpy(labels[masked]).to(logits.device), reduction="none")
        for number, loss in zip(numbers, losses.tolist(), strict=True):
            results[number] -= loss
        on_pass()
    return results


def _batches(lengths: dict[int, int], most_tokens: int) -> Iterator[list[int]]:
    """Groups the keys of rows of like length."""
    batch: list[int] = []
    for key in sorted(lengths, key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[key] > most_tokens:
            yield batch
            batch = []
        batch.append(key)
    if batch:
        yield batch
