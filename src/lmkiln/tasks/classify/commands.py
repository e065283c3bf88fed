"""Uses a finished classifier."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import tee
from typing import Any

import numpy as np

from lmkiln.config.commands import PredictOptions
from lmkiln.config.limits import MAX_TEXT_CHARACTERS
from lmkiln.config.plan import Setup
from lmkiln.data.preparing.ragged import Ragged
from lmkiln.data.reading.corpus import Corpus
from lmkiln.models.builder import Model
from lmkiln.models.configs import context_of
from lmkiln.models.forward.bert import fast_encoder
from lmkiln.models.forward.objective import eval_step
from lmkiln.tasks.classify.batches import ClassifyBatches
from lmkiln.tasks.classify.labels import Labels
from lmkiln.tasks.classify.loss import ClassifierLoss, FastClassifierLoss
from lmkiln.tasks.classify.predicted_table import own_rows, predicted_table, probabilities_of
from lmkiln.tasks.classify.reader import LabelledRecords
from lmkiln.tasks.classify.task import columns_of, labelled_batch, template_for
from lmkiln.tasks.commands import About, ModelCommands
from lmkiln.tasks.prediction import Texts, checked, lines_of, predictions, texts_of
from lmkiln.tasks.trained_model import Loaded
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter

Inputs = Iterable[str | Sequence[str]] | Corpus


class ClassifierCommands(ModelCommands):
    def about(self, device: str) -> About:
        config = self.load(device).model.config
        return About("predict", len(columns_of(config)) or 1, has_probabilities=bool(Labels.of_model(config).classes))

    def _predictor(self, options: PredictOptions) -> "_Predictor":
        loaded = self.load(options.device)
        objective = self.kept("objective", options.device, lambda: _quickest_pass(loaded.model))
        return _Predictor(loaded, objective, options.probabilities, self.reporter)

    def predict(self, inputs: Inputs, options: PredictOptions) -> Iterator[Any]:
        predictor = self._predictor(options)
        for logits in predictor.logits(predictor.texts(inputs)):
            yield None if logits is None else _result(logits, predictor.labels, options.probabilities)

    def predict_table(self, inputs: Inputs, options: PredictOptions) -> Iterator[Sequence[Any]]:
        predictor = self._predictor(options)
        texts = predictor.texts(inputs)
        if table := predictor.table(inputs):
            headings, rows = own_rows(table)
        else:
            texts, again = tee(texts)
            headings = {name: name for name in predictor.columns or ["text"]}
            cells = (each if len(headings) == 2 else ["\t".join(each)] for each in again)
            rows = (dict(zip(headings, each, strict=False)) for each in cells)
        return predicted_table(headings, rows, predictor.logits(texts), predictor.labels, options.probabilities)


def _quickest_pass(model: Model) -> ClassifierLoss:
    """The fast pass does no work for padding, and in the last layer only what the first token needs."""
    if encoder := fast_encoder(model, Setup(device=model.device.type)):
        return FastClassifierLoss(model, Setup(), encoder, frozen_layers=0).eval()
    return ClassifierLoss(model, Setup()).eval()


def _result(logits: np.ndarray, labels: Labels, with_probabilities: bool) -> Any:
    """Returns a score, a label or a list of labels, or a dict that adds each class's probability."""
    if not labels.classes:
        return float(labels.predicted(logits))
    label = labels.names(logits > labels.cuts) if labels.is_multi else labels.predicted(logits)
    if not with_probabilities:
        return label
    probabilities = dict(zip(labels.classes, probabilities_of(logits, labels), strict=True))
    return {"labels" if labels.is_multi else "label": label, "probabilities": probabilities}


class _Predictor:
    """Finds the logits of texts or pairs, a batch at a time, and tells of those that it has to cut."""

    def __init__(
        self, loaded: Loaded, objective: ClassifierLoss, gives_probabilities: bool, reporter: Reporter
    ) -> None:
        self.labels = Labels.of_model(loaded.model.config)
        self.columns = columns_of(loaded.model.config)
        self._tokenizer = loaded.tokenizer
        self._reporter = reporter
        self._objective = objective
        self.length = min(context_of(loaded.model.config), ClassifyBatches.longest_default_row)
        self.cut = 0
        if gives_probabilities and not self.labels.classes:
            raise InputError("This model predicts a score, which has no probabilities. Leave out --probabilities.")

    def table(self, inputs: Inputs) -> LabelledRecords | None:
        if isinstance(inputs, Corpus) and inputs.files[0].format != "text":
            return LabelledRecords(inputs, None, self.columns)
        return None

    def texts(self, inputs: Inputs) -> Iterator[Texts]:
        if isinstance(inputs, Corpus):
            inputs = texts_of(self.table(inputs) or lines_of(inputs))
        return checked(inputs, [len(self.columns)] if self.columns else [1, 2])

    def logits(self, inputs: Iterable[Texts]) -> Iterator[np.ndarray | None]:
        """Yields each input's logits, or None for one with no text."""
        yield from predictions(inputs, self._batch_logits)
        if self.cut:
            self._reporter.notice(f"Inputs longer than {self.length} tokens: {self.cut:,}. Their ends were not read.")

    def _batch_logits(self, inputs: list[Texts]) -> list[np.ndarray]:
        if len(set(map(len, inputs))) > 1:  # Single texts and pairs have different templates.
            return [result for texts in inputs for result in self._batch_logits([texts])]
        template = template_for(self._tokenizer, len(inputs[0]))
        first, second = map(Ragged.of, zip(*map(self._ids, inputs), strict=True))
        self.cut += int(np.count_nonzero(first.lengths + second.lengths + template.size > self.length))
        unused = self.labels.stand_ins(len(inputs))
        batch = labelled_batch(first, second, unused, template, self._tokenizer.pad_id, self.length)
        _, logits = eval_step(self._objective, self._reporter, batch)
        return list(logits)

    def _ids(self, texts: Texts) -> tuple[list[int], list[int]]:
        """Returns the ids of a text or a pair. Of a long text there are more than a row holds, but not all."""
        if len(texts) == 1:
            return self._tokenizer.first_ids(texts, self.length + 1)[0], []
        # Which of two long texts is the longer decides a token of the row, so a pair is first cut as in training.
        first, second = self._tokenizer.ids([text[:MAX_TEXT_CHARACTERS] for text in texts])
        return first, second
