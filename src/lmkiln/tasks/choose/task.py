"""The choose task: the model reads the question beside each choice, and gives each pair a score."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lmkiln.data.batching.batch import Batch, padded, padded_examples
from lmkiln.data.preparing.records import Records
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.reading.rows import Unusable
from lmkiln.tasks.base import Example, ExampleTask, Metrics, Result
from lmkiln.tasks.choose.reader import QuestionRecords
from lmkiln.tasks.example_batches import OwnExampleBatches
from lmkiln.tasks.questions.layouts import question_of
from lmkiln.tasks.recipe import OwnExampleRecipe
from lmkiln.util.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from lmkiln.models.builder import Model


class Choose(ExampleTask):
    """An example's arrays are [choices, tokens]. Questions may differ in their number of choices."""

    role = "AutoModelForMultipleChoice"

    def examples(self, records: Sequence[Any]) -> Iterator[list[Example] | str]:
        for record in records:
            yield [{**self._pairs(record["stem"], record["choices"]), "labels": np.array(record["right"])}]

    def _pairs(self, stem: str, choices: Sequence[str]) -> dict[str, np.ndarray]:
        """A stem that is too long loses its start, since the question stands at its end."""
        tokenizer = self.tokenizer
        template = tokenizer.pair
        (first,) = tokenizer.ids([tokenizer.end_of(stem, self.length)])
        rows = []
        for second in tokenizer.first_ids(choices, self.length):
            most, _ = template.limits(len(first), len(second), self.length)
            rows.append(template.fill(first[max(0, len(first) - int(most)) :], second, self.length))
        return {
            "input_ids": padded([ids or [tokenizer.end_id] for ids, _ in rows], tokenizer.pad_id),
            "token_type_ids": padded([types or [0] for _, types in rows], 0),
            "attention_mask": padded([[1] * max(1, len(ids)) for ids, _ in rows], 0),
        }

    def loss(self, model: "Model", batch: Batch) -> "tuple[Tensor, Tensor]":
        import torch.nn.functional as F

        labels: Any = batch.labels
        logits = _logits(model, {"input_ids": batch.input_ids, **batch.extra})
        return F.cross_entropy(logits, labels, reduction="sum"), logits.argmax(1)

    def score(self, model: "Model", results: Iterable[Result]) -> Metrics:
        marks = np.concatenate([result.outputs == result.batch.labels for result in results])
        return {"accuracy": float(marks.mean())}

    def predict(self, model: "Model", records: Sequence[Mapping[str, Any]]) -> Iterable[Any]:
        import torch

        for record in records:
            try:
                question = question_of(record)
            except Unusable as error:
                raise InputError(f"This model answers questions with choices, and an input is none: {error}.") from None
            batch = padded_examples([self._pairs(question.stem, question.choices)], self.tokenizer.pad_id)
            arrays = {"input_ids": batch.input_ids, **batch.extra}
            with torch.no_grad():
                logits = _logits(model, {name: torch.from_numpy(x).to(model.device) for name, x in arrays.items()})
            confidence, best = logits[0].softmax(0).max(0)
            yield {"choice": int(best), "text": question.choices[int(best)], "confidence": round(float(confidence), 4)}


def _logits(model: "Model", inputs: dict[str, Any]) -> "Tensor":
    """Returns [questions, choices]. A choice that only pads is ruled out, and attends to one token to stay finite."""
    mask = inputs["attention_mask"].clone()
    is_padding = mask[:, :, 0] == 0
    mask[:, :, 0] = 1
    named = {"input_ids": inputs["input_ids"], "attention_mask": mask}
    if (getattr(model.config, "type_vocab_size", None) or 0) > 1:
        named["token_type_ids"] = inputs["token_type_ids"]
    logits: Tensor = model(**named).logits.float()
    return logits.masked_fill(is_padding, -1e4)


class ChooseBatches(OwnExampleBatches):
    record_noun = "question"

    def records(self, corpus: Corpus) -> Records:
        return QuestionRecords(corpus)


class ChooseRecipe(OwnExampleRecipe):
    def results(self) -> dict[str, Any]:
        return super().results() if type(self.task) is not Choose else {}

    def selection_metric(self, metrics: Metrics) -> tuple[float, ...]:
        return -metrics["accuracy"], metrics["loss"]

    def usage(self, context: int) -> str:
        return f"""from transformers import AutoModelForMultipleChoice, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".", truncation_side="left")
model = AutoModelForMultipleChoice.from_pretrained(".")
stem = "Question: A dog runs in the park. What runs?\\nAnswer:"
choices = ["A dog", "A cat"]
pairs = tokenizer([stem] * len(choices), choices, padding=True, truncation=True, max_length={context})
inputs = {{name: values[None] for name, values in pairs.convert_to_tensors("pt").items()}}
print(choices[model(**inputs).logits.argmax()])"""
