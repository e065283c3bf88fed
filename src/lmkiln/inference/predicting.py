"""One prediction for each input, in order: a classifier's label or score, or an encoder's filled masks."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lmkiln.config.commands import PredictOptions
from lmkiln.config.limits import MAX_DOCUMENT_CHARACTERS, MAX_TEXT_CHARACTERS
from lmkiln.config.plan import Setup
from lmkiln.data.corpus import Corpus
from lmkiln.data.cutting import portions
from lmkiln.data.records import LabelledRecords, PlainRecords
from lmkiln.data.tokenizer import TextTokenizer
from lmkiln.errors import InputError
from lmkiln.events import Reporter
from lmkiln.inference.evaluating import columns_of, labels_of
from lmkiln.inference.loading import load, role_at
from lmkiln.models.building import Model, quiet_transformers
from lmkiln.models.classifier_loss import ClassifierLoss
from lmkiln.models.configs import context_of
from lmkiln.models.filling import fill_masks
from lmkiln.models.objective import assess
from lmkiln.tasks import classify

_AT_ONCE, _ROWS_IN_A_BATCH = 512, 16
Texts = tuple[str, ...]  # Empty for an input that has no text, whose prediction is None.


def predict(
    place: str, inputs: Iterable[str | Sequence[str]] | Corpus, options: PredictOptions, reporter: Reporter
) -> Iterator[Any]:
    role = role_at(place)
    if role in ("decoder", "seq2seq"):
        raise InputError(f"{place} writes text, and has no labels or masks. Use `lmkiln generate`.")
    model, tokenizer = load(place, role, options.device, reporter)
    kind = _Classifier if role == "classifier" else _Filler
    predictor = kind(model, tokenizer, options.probabilities, reporter)
    remaining = _texts(inputs, columns_of(model.config), role == "classifier")
    for chunk in portions(remaining, _AT_ONCE, lambda texts: sum(map(len, texts))):
        order = sorted((n for n, texts in enumerate(chunk) if texts), key=lambda n: len("".join(chunk[n])))
        results: dict[int, Any] = {}
        with quiet_transformers():
            for start in range(0, len(order), _ROWS_IN_A_BATCH):
                numbers = order[start : start + _ROWS_IN_A_BATCH]
                results |= zip(numbers, predictor.on([chunk[number] for number in numbers]), strict=True)
        yield from map(results.get, range(len(chunk)))
    predictor.report()


def _texts(inputs: Iterable[str | Sequence[str]] | Corpus, columns: list[str], classifies: bool) -> Iterator[Texts]:
    if isinstance(inputs, Corpus):
        if classifies and inputs.files[0].format != "text":
            records = iter(LabelledRecords(inputs, None, False, columns))
        else:
            records = iter(
                PlainRecords(replace(inputs, options=inputs.options.model_copy(update={"documents": "line"})))
            )
        inputs = (() if record.dropped else record.texts for record in records)
    for number, each in enumerate(inputs, 1):
        texts = (each,) if isinstance(each, str) else tuple(each)
        texts = tuple(texts[0].split("\t")) if len(columns) == 2 and len(texts) == 1 else texts
        if not "".join(texts).strip():
            yield ()
        elif len(texts) == len(columns) or (not columns and len(texts) <= 1 + classifies):
            yield texts
        else:
            wanted = "a pair: two columns, or two texts with a tab between" if len(columns) == 2 else "one text"
            raise InputError(
                f"Input {number} has {len(texts)} text{'s' * (len(texts) > 1)}, but this model takes {wanted}."
            )


class _Classifier:
    def __init__(self, model: Model, tokenizer: TextTokenizer, probabilities: bool, reporter: Reporter) -> None:
        self._tokenizer, self._probabilities, self._reporter = tokenizer, probabilities, reporter
        self._labels, self._objective = labels_of(model.config), ClassifierLoss(model, Setup())
        self._length, self._cut = min(context_of(model.config), classify.LONGEST_DEFAULT_ROW), 0
        if probabilities and not self._labels.classes:
            raise InputError("This model predicts a score, which has no probabilities. Leave out --probabilities.")

    def on(self, inputs: list[Texts]) -> list[Any]:
        if len(set(map(len, inputs))) > 1:
            return [result for texts in inputs for result in self.on([texts])]
        template = classify.template_for(self._tokenizer, len(inputs[0]))
        pairs = list(map(self._ids, inputs))
        self._cut += sum(len(first) + len(second) + template.size > self._length for first, second in pairs)
        unused = classify.typed_labels(np.zeros(len(pairs)), self._labels)
        batch = classify.labelled_batch(pairs, unused, template, self._tokenizer, self._length)
        return [self._result(logits) for logits in assess(self._objective, self._reporter, batch)[1]]

    def _ids(self, texts: Texts) -> tuple[list[int], list[int]]:
        """Returns the ids of a text or a pair. Of a long text there are more than a row holds, but not all."""
        if len(texts) == 1:
            return self._tokenizer.first_ids(texts, self._length + 1)[0], []
        # Which of two long texts is the longer decides a token of the row, so a pair is first cut as in training.
        first, second = self._tokenizer.ids([text[:MAX_TEXT_CHARACTERS] for text in texts])
        return first, second

    def _result(self, logits: np.ndarray) -> Any:
        label = classify.label_of(logits, self._labels)
        if not self._probabilities:
            return label if self._labels.classes else float(label)
        shares = torch.from_numpy(logits).softmax(0).tolist()
        return {"label": label, "probabilities": dict(zip(self._labels.classes, map(_rounded, shares), strict=True))}

    def report(self) -> None:
        if self._cut:
            self._reporter.notice(f"Inputs longer than {self._length} tokens: {self._cut:,}. Their ends were not read.")


class _Filler:
    def __init__(self, model: Model, tokenizer: TextTokenizer, probabilities: bool, reporter: Reporter) -> None:
        self._model, self._tokenizer, self._probabilities, self._reporter = model, tokenizer, probabilities, reporter
        assert tokenizer.mask_id is not None
        self._mask_id, self._without_a_mask = tokenizer.mask_id, 0
        self._mask = re.compile(rf"( ?)(?:\[MASK\]|<mask>|{re.escape(tokenizer.spelling(self._mask_id))})")

    def on(self, inputs: list[Texts]) -> list[Any]:
        if any(len(text) > MAX_DOCUMENT_CHARACTERS for (text,) in inputs):
            raise InputError(
                f"A text to fill is longer than the limit of {MAX_DOCUMENT_CHARACTERS:,} characters. "
                "Split it into lines."
            )
        split = [self._mask.split(text) for (text,) in inputs]  # Text, then the space before a mask, then text.
        encoded = [
            [token for ids in self._tokenizer.ids(parts[::2]) for token in (self._mask_id, *ids)][1:] for parts in split
        ]
        results = []
        for parts, (_, masks) in zip(split, fill_masks(self._model, self._tokenizer, encoded), strict=True):
            self._without_a_mask += not masks
            words = [[(self._word(token), share) for token, share in candidates] for candidates in masks]
            fills = (
                space + best[0][0] + after for space, best, after in zip(parts[1::2], words, parts[2::2], strict=True)
            )
            text = parts[0] + "".join(fills)
            shown = [[{"token": word, "probability": _rounded(share)} for word, share in each] for each in words]
            results.append({"text": text, "masks": shown} if self._probabilities else text)
        return results

    def _word(self, token: int) -> str:
        return self._tokenizer.decode([token]).strip(" ").removeprefix("##")

    def report(self) -> None:
        if self._without_a_mask:
            self._reporter.notice(f"Inputs with no [MASK] to fill, which are unchanged: {self._without_a_mask:,}.")


def _rounded(share: float) -> float:
    return round(share, 6)
