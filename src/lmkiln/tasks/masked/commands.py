"""Uses a finished encoder to fill masks."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lmkiln.config.commands import EvaluateOptions, PredictOptions
from lmkiln.config.limits import MAX_DOCUMENT_CHARACTERS
from lmkiln.data.reading.corpus import Corpus
from lmkiln.tasks.batch_source import BatchSource
from lmkiln.tasks.commands import About, ModelCommands, row_length
from lmkiln.tasks.masked.mask_filler import fill_masks
from lmkiln.tasks.prediction import Texts, checked, lines_of, predictions, rounded, texts_of
from lmkiln.tasks.questions.reader import holds_questions, questions_in
from lmkiln.tasks.questions.scores import Examiner
from lmkiln.tasks.trained_model import Loaded
from lmkiln.util.errors import InputError


class EncoderCommands(ModelCommands):
    def about(self, device: str) -> About:
        return About("predict", has_probabilities=True, example="It was a [MASK] day.")

    def evaluate(self, corpus: Corpus, options: EvaluateOptions) -> dict[str, Any]:
        if not holds_questions(corpus):
            return super().evaluate(corpus, options)
        loaded = self.load(options.device)
        length = row_length(loaded.model, options, BatchSource.longest_default_row)
        return Examiner(*loaded, self.spec.kind, length, self.reporter).scores(questions_in(corpus))

    def predict(self, inputs: Iterable[str | Sequence[str]] | Corpus, options: PredictOptions) -> Iterator[Any]:
        filler = _Filler(self.load(options.device), options.probabilities)
        texts = texts_of(lines_of(inputs)) if isinstance(inputs, Corpus) else inputs
        yield from predictions(checked(texts, [1]), filler.fill)
        if filler.without_a_mask:
            self.reporter.notice(f"Inputs with no [MASK] to fill, which are unchanged: {filler.without_a_mask:,}.")


class _Filler:
    """Fills the masks in a batch of texts at a time, and counts the texts that have none."""

    def __init__(self, loaded: Loaded, gives_probabilities: bool) -> None:
        self._model, self._tokenizer = loaded
        self._gives_probabilities = gives_probabilities
        assert self._tokenizer.mask_id is not None
        self._mask_id = self._tokenizer.mask_id
        self._mask = re.compile(rf"( ?)(?:\[MASK\]|<mask>|{re.escape(self._tokenizer.spelling(self._mask_id))})")
        self.without_a_mask = 0

    def fill(self, inputs: list[Texts]) -> list[Any]:
        if any(len(text) > MAX_DOCUMENT_CHARACTERS for (text,) in inputs):
            raise InputError(
                f"A text to fill is longer than the limit of {MAX_DOCUMENT_CHARACTERS:,} characters. "
                "Split it into lines."
            )
        split = [self._mask.split(text) for (text,) in inputs]  # Text, then the space before a mask, then text.
        encoded = [self._joined_by_masks(parts[::2]) for parts in split]
        results = []
        for parts, (_, masks) in zip(split, fill_masks(self._model, self._tokenizer, encoded), strict=True):
            self.without_a_mask += not masks
            words = [[(self._word(token), share) for token, share in candidates] for candidates in masks]
            text = parts[0]
            for space, candidates, after in zip(parts[1::2], words, parts[2::2], strict=True):
                text += space + candidates[0][0] + after
            shown = [[{"token": word, "probability": rounded(share)} for word, share in each] for each in words]
            results.append({"text": text, "masks": shown} if self._gives_probabilities else text)
        return results

    def _joined_by_masks(self, texts: list[str]) -> list[int]:
        first, *rest = self._tokenizer.ids(texts)
        return first + [token for ids in rest for token in (self._mask_id, *ids)]

    def _word(self, token: int) -> str:
        return self._tokenizer.decode([token]).strip(" ").removeprefix("##")
