"""Has a decoder or an encoder pick the choice that it finds likeliest, and counts how often that is right."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np

from lmkiln.data.tokenizers.long_texts import portions
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.models.builder import Model
from lmkiln.models.configs import context_of
from lmkiln.models.kind import ModelKind
from lmkiln.scoring.findings import Section, dumped
from lmkiln.tasks.base import Metrics
from lmkiln.tasks.batch_source import Divided
from lmkiln.tasks.questions.layouts import Question
from lmkiln.tasks.questions.likelihoods import (
    Scored,
    log_likelihoods,
    pseudo_log_likelihoods,
    scored_apart,
    scored_together,
)
from lmkiln.util.events import Reporter

Marks = dict[str, bool]  # For each way of choosing, whether it got a question right.
_QUESTIONS_AT_ONCE = 256
_LONGEST_IN_VALIDATION = 2048


@dataclass(frozen=True)
class Examiner:
    """`length` is the most tokens that the model sees."""

    model: Model
    tokenizer: TextTokenizer
    kind: ModelKind
    length: int
    reporter: Reporter

    def scores(self, questions: Iterable[Question]) -> dict[str, Any]:
        """Returns the result of `lmkiln evaluate`, in bounded memory."""
        self.reporter.phase("evaluating")
        right = Counter[str]()
        asked = Counter[str]()
        groups: dict[str, Counter[bool]] = defaultdict(Counter)
        for chunk in portions(questions, _QUESTIONS_AT_ONCE, lambda each: len(each.stem) * len(each.choices)):
            for question, marks, more in zip(chunk, self.marks(chunk), self._marks_of_llm_c(chunk), strict=True):
                asked.update(list(marks | more))
                right.update(marks | more)
                if question.group:
                    groups[question.group][marks["acc"]] += 1
        rows: list[Any] = [[name, each[True] / each.total(), each.total()] for name, each in sorted(groups.items())]
        sections = dumped([Section(title="By group", columns=["group", "acc", "examples"], rows=rows)])
        return {**{name: right[name] / count for name, count in asked.items()}, "examples": asked["acc"], **sections}

    def marks(self, questions: Sequence[Question]) -> list[Marks]:
        """`acc` picks the highest log probability, and `acc_norm` the highest for each character of the choice."""
        opens = self.kind.generates
        room = self.length if opens else self.length - self.tokenizer.single.size
        texts = [scored_together(self.tokenizer, each, room, opens) for x in questions for each in x.prompts]
        found = iter(self._likelihoods(texts))
        results = []
        for question in questions:
            likelihoods = np.array(list(islice(found, len(question.choices))))
            marks = {"acc": int(likelihoods.argmax()) == question.right}
            if question.stem:  # A minimal pair's sentences are alike in length.
                sizes = [max(1, len(words) - 1) for _, words in question.prompts]
                marks["acc_norm"] = int((likelihoods / sizes).argmax()) == question.right
            results.append(marks)
        return results

    def _marks_of_llm_c(self, questions: Sequence[Question]) -> list[Marks]:
        """Scores HellaSwag's texts as they are written, and for `accuracy_norm` by the token."""
        prompts = [(question.as_written or []) if self.kind.generates else [] for question in questions]
        texts = [scored_apart(self.tokenizer, prompt, self.length) for own in prompts for prompt in own]
        found = zip(self._likelihoods(texts), (max(1, text.targets) for text in texts), strict=True)
        results: list[Marks] = []
        for question, own in zip(questions, prompts, strict=True):
            results.append({})
            if own:
                likelihoods, sizes = np.array(list(islice(found, len(own)))).T
                results[-1]["accuracy"] = int(likelihoods.argmax()) == question.right
                results[-1]["accuracy_norm"] = int((likelihoods / sizes).argmax()) == question.right
        return results

    def _likelihoods(self, texts: Sequence[Scored]) -> list[float]:
        model = self.model.eval()
        if self.kind.generates:
            return log_likelihoods(model, self.tokenizer.pad_id, texts, self.reporter.progress)
        return pseudo_log_likelihoods(model, self.tokenizer, texts, self.reporter.progress)


def validation_scores(
    model: Model,
    tokenizer: TextTokenizer,
    kind: ModelKind,
    sets: Mapping[str, list[Question]],
    divided: Divided,
    reporter: Reporter,
) -> Metrics:
    """Returns each set's figures, under names such as `acc_blimp`."""
    examiner = Examiner(model, tokenizer, kind, min(context_of(model.config), _LONGEST_IN_VALIDATION), reporter)
    metrics = {}
    for name, questions in sets.items():
        marks = divided(examiner.marks, questions)
        for way in marks[0]:
            metrics[f"{way}_{name}"] = fmean(each[way] for each in marks if way in each)
    return metrics
