"""Multiple choice in HellaSwag's format: a decoder picks the ending that it finds likeliest."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F

from lmkiln.config.limits import MAX_ENDINGS
from lmkiln.data.batching.batch import NO_TARGET, padded
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.reading.rows import read_rows, refusal
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.models.builder import Model
from lmkiln.util.errors import InputError

Question = tuple[str, list[str], int]  # The context, the endings, and the right one's number.
_ENDINGS_AT_ONCE = 8


def is_multiple_choice(corpus: Corpus) -> bool:
    """Tells whether the data's first row has `endings`."""
    file = corpus.files[0]
    if file.format not in ("jsonl", "json", "parquet") or corpus.options.column:
        return False
    rows = (row for row in read_rows(file, corpus.options, corpus.reporter) if row.fields)
    return any("endings" in row.fields for row in islice(rows, 1))


@torch.no_grad()
def choose_endings(model: Model, tokenizer: TextTokenizer, corpus: Corpus, length: int) -> dict[str, float]:
    """Returns the shares of right choices: `accuracy` by summed loss, and `accuracy_norm` by loss per token."""
    corpus.reporter.phase("evaluating")
    count = 0
    right_by_sum = 0
    right_by_mean = 0
    for context, endings, right in islice(_questions(corpus), corpus.options.limit):
        prompt = tokenizer.prompt_ids(tokenizer.end_of(context, length + 1))
        scored = [
            _losses(model, tokenizer, prompt, endings[start : start + _ENDINGS_AT_ONCE], length)
            for start in range(0, len(endings), _ENDINGS_AT_ONCE)
        ]
        losses, sizes = map(torch.cat, zip(*scored, strict=True))
        count += 1
        right_by_sum += int(losses.argmin()) == right
        right_by_mean += int((losses / sizes).argmin()) == right
        corpus.reporter.progress()
    if not count:
        raise InputError(f"No row of {corpus.about} is a whole question with its answer.")
    return {"accuracy": right_by_sum / count, "accuracy_norm": right_by_mean / count, "examples": count}


def _losses(
    model: Model, tokenizer: TextTokenizer, prompt: list[int], endings: list[str], length: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each ending's summed loss, and its number of tokens. A row that is too long loses its start."""
    continuations = tokenizer.ids([tokenizer.end_of(" " + ending, length + 1) for ending in endings])
    inputs = padded([(prompt + ids)[-length - 1 : -1] for ids in continuations], tokenizer.pad_id)
    labels = padded([([NO_TARGET] * (len(prompt) - 1) + ids)[-length:] for ids in continuations], NO_TARGET)
    targets = torch.from_numpy(labels).to(model.device)
    logits = model(input_ids=torch.from_numpy(inputs).to(model.device), use_cache=False).logits
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)
    return losses.sum(1), (targets != NO_TARGET).sum(1)


def _questions(corpus: Corpus) -> Iterator[Question]:
    skipped = 0
    for file in corpus.files:
        for row in read_rows(file, corpus.options, corpus.reporter):
            if not (row.fields or row.damage):
                continue
            found = row.damage or _question(row.fields)
            if not isinstance(found, str):
                yield found
            elif corpus.options.skip_damaged:
                skipped += 1
            else:
                raise refusal(file, row, found)
    if skipped:
        corpus.reporter.notice(f"Damaged questions that were skipped: {skipped:,}.")


def _question(fields: dict[str, Any]) -> Question | str:
    """Returns the row's question, or a sentence that says what is wrong with it."""
    context = fields.get("ctx")
    endings = fields.get("endings")
    label = str(fields.get("label")).strip().removesuffix(".0")
    if not isinstance(context, str):
        return "'ctx' must hold the text that the endings continue"
    if not isinstance(endings, list) or len(endings) < 2 or not all(isinstance(each, str) for each in endings):
        return "'endings' must be a list of two or more texts"
    if len(endings) > MAX_ENDINGS:
        return f"the question has more than the limit of {MAX_ENDINGS:,} endings"
    if not label.isdecimal() or int(label) >= len(endings):
        return f"'label' must be the right ending's number, from 0 to {len(endings) - 1}"
    try:
        "".join([context, *endings]).encode()
    except UnicodeError:
        return "its text is not valid Unicode"
    return context, endings, int(label)
