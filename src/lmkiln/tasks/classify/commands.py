"""Uses a finished classifier."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from lmkiln.config.commands import PredictOptions
from lmkiln.config.limits import MAX_TEXT_CHARACTERS
from lmkiln.config.plan import Setup
from lmkiln.data.preparing.ragged import Ragged
from lmkiln.data.reading.corpus import Corpus
from lmkiln.models.configs import context_of
from lmkiln.models.forward.objective import eval_step
from lmkiln.tasks.classify.loss import ClassifierLoss
from lmkiln.tasks.classify.reader import LabelledRecords
from lmkiln.tasks.classify.task import ClassifyBatches, columns_of, labelled_batch, labels_of, template_for
from lmkiln.tasks.commands import ModelCommands
from lmkiln.tasks.prediction import Texts, checked, lines_of, predictions, rounded, texts_of
from lmkiln.tasks.trained_model import Loaded
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter


class ClassifierCommands(ModelCommands):
    def predict(self, inputs: Iterable[str | Sequence[str]] | Corpus, options: PredictOptions) -> Iterator[Any]:
        loaded = self.load(options.device)
        columns = columns_of(loaded.model.config)
        predictor = _Predictor(loaded, options.probabilities, self.reporter)
        if isinstance(inputs, Corpus):
            is_table = inputs.files[0].format != "text"
            inputs = texts_of(LabelledRecords(inputs, None, False, columns) if is_table else lines_of(inputs))
        yield from predictions(checked(inputs, [len(columns)] if columns else [1, 2]), predictor.predict)
        if predictor.cut:
            self.reporter.notice(
                f"Inputs longer than {predictor.length} tokens: {predictor.cut:,}. Their ends were not read."
            )


class _Predictor:
    """Predicts for a batch of texts or pairs at a time, and counts those that it has to cut."""

    def __init__(self, loaded: Loaded, gives_probabilities: bool, reporter: Reporter) -> None:
        self._tokenizer = loaded.tokenizer
        self._gives_probabilities = gives_probabilities
        self._reporter = reporter
        self._labels = labels_of(loaded.model.config)
        self._objective = ClassifierLoss(loaded.model, Setup())
        self.length = min(context_of(loaded.model.config), ClassifyBatches.longest_default_row)
        self.cut = 0
        if gives_probabilities and not self._labels.classes:
            raise InputError("This model predicts a score, which has no probabilities. Leave out --probabilities.")

    def predict(self, inputs: list[Texts]) -> list[Any]:
        if len(set(map(len, inputs))) > 1:  # Single texts and pairs have different templates.
            return [result for texts in inputs for result in self.predict([texts])]
        template = template_for(self._tokenizer, len(inputs[0]))
        first, second = map(Ragged.of, zip(*map(self._ids, inputs), strict=True))
        self.cut += int(np.count_nonzero(first.lengths + second.lengths + template.size > self.length))
        unused = self._labels.typed(np.zeros(len(inputs)))
        batch = labelled_batch(first, second, unused, template, self._tokenizer.pad_id, self.length)
        _, logits = eval_step(self._objective, self._reporter, batch)
        return list(map(self._result, logits))

    def _ids(self, texts: Texts) -> tuple[list[int], list[int]]:
        """Returns the ids of a text or a pair. Of a long text there are more than a row holds, but not all."""
        if len(texts) == 1:
            return self._tokenizer.first_ids(texts, self.length + 1)[0], []
        # Which of two long texts is the longer decides a token of the row, so a pair is first cut as in training.
        first, second = self._tokenizer.ids([text[:MAX_TEXT_CHARACTERS] for text in texts])
        return first, second

    def _result(self, logits: np.ndarray) -> Any:
        label = self._labels.predicted(logits)
        if not self._gives_probabilities:
            return label if self._labels.classes else float(label)
        shares = map(rounded, torch.from_numpy(logits).softmax(0).tolist())
        return {"label": label, "probabilities": dict(zip(self._labels.classes, shares, strict=True))}
