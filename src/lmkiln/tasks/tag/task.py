"""The tag task: its examples, its scores and its predictions."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lmkiln.data.batching.batch import NO_TARGET, Batch, padded_examples
from lmkiln.data.preparing.layouts import ExampleList, NamedArrays
from lmkiln.scoring.findings import Findings
from lmkiln.tasks.base import Example, ExampleTask, Key, Metrics, Result
from lmkiln.tasks.tag.options import TagOptions
from lmkiln.tasks.tag.shifts import ShiftedScores
from lmkiln.tasks.tag.tags import Tags
from lmkiln.tasks.tag.words import Words, windows
from lmkiln.util.files import name_for

if TYPE_CHECKING:
    from lmkiln.models.builder import Model
    from lmkiln.models.configs import Config

_SAMPLES = 3
_SAMPLE_CHARACTERS = 160


class Tag(ExampleTask):
    """Makes an example of each window of a text. Every token has a target, and a word's first gives its tag."""

    role = "tagger"
    can_be_padded = True
    options: TagOptions
    # The batch source sets these from the data, or from a finished model.
    tags: Tags
    numbered: Sequence[str] = ()
    findings = Findings()  # Of the latest `score`.

    def examples(self, records: Sequence[Mapping[str, Any]]) -> Iterator[list[Example] | str]:
        for record in records:
            yield list(self._windows(record["words"], record["tags"]))

    def _windows(self, words: Words, tags: list[str]) -> Iterator[Example]:
        ids, sizes = words.tokenized(self.tokenizer)
        first_tokens = np.cumsum(sizes) - sizes
        of_first_tokens, of_others = self.tags.targets(tags)
        targets = np.repeat(of_others, sizes)
        targets[first_tokens] = of_first_tokens
        rows = list(windows(ids, self.tokenizer, self.length))
        name = name_for(words.text, tags) if len(rows) > 1 else ""
        for number, (input_ids, tagged, in_row) in enumerate(rows):
            labels = np.full(len(input_ids), NO_TARGET)
            labels[in_row] = targets[tagged]
            first, stop = np.searchsorted(first_tokens, [tagged.start, tagged.stop])
            yield {
                "input_ids": input_ids,
                "labels": labels,
                "first_tokens": first_tokens[first:stop] + (in_row.start - tagged.start),
                "tags": tags[first:stop],
                "window": {"text": name, "number": number, "count": len(rows)},
            }

    def collate(self, examples: ExampleList, keys: Sequence[Key], length: int) -> Batch:
        """The examples' other entries are for `score`."""
        rows = [{"input_ids": each["input_ids"], "labels": each["labels"]} for each in examples]
        return padded_examples(rows, self.tokenizer.pad_id)

    def configure(self, config: "Config") -> None:
        config.id2label = dict(enumerate(self.tags.names))
        config.label2id = {name: number for number, name in enumerate(self.tags.names)}
        config.tags_by_number = list(self.numbered)
        config.tag_column = self.options.data.label

    def score(self, model: "Model", results: Iterable[Result]) -> Metrics:
        from lmkiln.models.builder import output_layer

        is_training = hasattr(self, "data")
        may_shift = is_training and self.options.shift and output_layer(model).bias is not None
        scores = ShiftedScores(self.tags, may_shift)
        for result in results:
            for example, logits in zip(result.examples, result.outputs, strict=True):
                scores.add(example, logits)
        metrics, self.findings = scores.finish()
        return metrics

    def predict(self, model: "Model", records: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
        from lmkiln.models.forward.bert import kept_encoder
        from lmkiln.tasks.tag.tagger import Tagger, words_in

        texts = [words_in(record, self.options.data.column) for record in records]
        return Tagger(model, self.tokenizer, self.length, self.reporter, kept_encoder(model)).predictions(texts)

    def sample(self, model: "Model") -> str:
        """Returns some validation texts, with what the model finds in brackets."""
        from lmkiln.tasks.tag.tagger import Tagger

        valid = self.data.valid
        entries = valid.entries(np.unique(np.arange(_SAMPLES) * len(valid) // _SAMPLES))
        examples = valid.listed(entries, NamedArrays(self.length, self.tokenizer.size))
        texts = [" ".join(self.decode(each["input_ids"].tolist()).split())[:_SAMPLE_CHARACTERS] for each in examples]
        tagger = Tagger(model, self.tokenizer, self.length, self.reporter)
        predictions = tagger.predictions([(Words.of_text(text), False) for text in texts])
        return "\n".join(map(_in_brackets, texts, predictions))


def _in_brackets(text: str, prediction: dict[str, Any]) -> str:
    for found in reversed(prediction.get("entities") or prediction.get("words") or []):
        text = f"{text[: found['start']]}[{found['text']}|{found['label']}]{text[found['end'] :]}"
    return text
