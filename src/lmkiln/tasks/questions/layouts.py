"""The usual layouts of a question with choices, each told by its fields.

A language model is given the same words as in lm-evaluation-harness, so that the figures can be compared.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from lmkiln.config.limits import MAX_ENDINGS
from lmkiln.data.reading.rows import Unusable

Fields = Mapping[str, Any]
Prompt = tuple[str, str]  # A context, and the words after it that are scored.
_ANSWER_FIELDS = ("answerkey", "answer", "label", "gold", "answer_idx")
_PASSAGE_FIELDS = ("article", "passage", "context", "support")
_CONNECTIVES = {"cause": "because", "effect": "therefore"}


@dataclass(frozen=True)
class Question:
    stem: str  # All that comes before a choice.
    choices: list[str]
    right: int | None  # None if the row doesn't say.
    prompts: list[Prompt]  # One for each choice.
    group: str | None = None  # Such as a phenomenon of grammar, or a subject.
    as_written: list[Prompt] | None = None  # HellaSwag's texts as llm.c scores them.


def _continued(stem: str, choices: list[str], right: int | None, **others: Any) -> Question:
    return Question(stem, choices, right, [(stem, f" {choice}") for choice in choices], **others)


def _text(fields: Fields, name: str) -> str:
    if not isinstance(text := fields.get(name), str):
        raise Unusable(f"{name!r} must hold text")
    return text


def _texts(values: Any, name: str) -> list[str]:
    """Returns a list of choices. One that is a number is taken as it is written."""
    if not isinstance(values, list) or len(values) < 2 or not all(type(x) in (str, int, float) for x in values):
        raise Unusable(f"{name!r} must be a list of two or more texts")
    if len(values) > MAX_ENDINGS:
        raise Unusable(f"the question has more than the limit of {MAX_ENDINGS:,} endings")
    return list(map(str, values))


def _numbered(fields: Fields, names: Sequence[str]) -> list[str]:
    """Returns the choices in columns of their own. A question with fewer leaves the last ones empty."""
    values = [fields[name] for name in takewhile(fields.__contains__, names)]
    while values and values[-1] in (None, ""):
        values.pop()
    return _texts(values, names[0])


def _series(fields: Fields, prefix: str, first: int) -> list[str]:
    return list(takewhile(fields.__contains__, (f"{prefix}{number}" for number in count(first))))


def _right(fields: Fields, choices: list[str], labels: Sequence[str] = (), first: int = 0) -> int | None:
    """Returns the right choice's place, which may be given by its label, letter, number or text."""
    name = next((name for name in _ANSWER_FIELDS if name in fields), None)
    value = fields[name] if name else None
    answer = "" if value is None else str(value).strip()
    if answer in ("", "-1"):  # Published test sets hide their answers so.
        return None
    if answer in labels:
        return labels.index(answer)
    places = set()
    if answer in ascii_uppercase and len(answer) == 1:
        places.add(ascii_uppercase.index(answer))
    with suppress(ValueError):
        places.add(int(answer.removesuffix(".0")) - first)
    places &= set(range(len(choices)))
    if isinstance(value, str) and answer in choices and (name == "answer" or not places):
        places.add(choices.index(answer))
    if len(places) > 1:
        raise Unusable(f"{name!r} is {answer}, which is one choice's text and another's place. Call that field 'label'")
    if not places:
        last = len(choices) - 1 + first
        raise Unusable(f"{name!r} must be the right ending's number, from {first} to {last}, or its letter or text")
    return places.pop()


def _minimal_pair(fields: Fields) -> Question:
    group = fields.get("linguistics_term") or fields.get("uid")
    sentences = [_text(fields, "sentence_good"), _text(fields, "sentence_bad")]
    return _continued("", sentences, 0, group=str(group) if group else None)


def _hellaswag(fields: Fields) -> Question:
    context = _text(fields, "ctx")
    endings = _texts(fields["endings"], "endings")
    as_written = [(context, f" {ending}") for ending in endings]
    if all(isinstance(fields.get(name), str) for name in ("activity_label", "ctx_a", "ctx_b")):
        context = f"{fields['activity_label']}: {fields['ctx_a']} {fields['ctx_b'].capitalize()}"
    choices = list(map(_without_wikihow_marks, endings))
    return _continued(_without_wikihow_marks(context), choices, _right(fields, endings), as_written=as_written)


def _without_wikihow_marks(text: str) -> str:
    unmarked = re.sub(r"\[[^\]\n]{0,1000}\]", "", text.strip().replace(" [title]", ". "))
    return unmarked.replace("  ", " ")


def _swag(fields: Fields) -> Question:
    endings = _numbered(fields, _series(fields, "ending", 0))
    stem = fields.get("startphrase") or f"{_text(fields, 'sent1')} {_text(fields, 'sent2')}"
    return _continued(str(stem), endings, _right(fields, endings))


def _piqa(fields: Fields) -> Question:
    solutions = _numbered(fields, ("sol1", "sol2"))
    return _continued(f"Question: {_text(fields, 'goal')}\nAnswer:", solutions, _right(fields, solutions))


def _winogrande(fields: Fields) -> Question:
    """Each option fills the gap, and the rest of the sentence is scored."""
    sentence = _text(fields, "sentence")
    before, gap, after = sentence.partition("_")
    if not gap:
        raise Unusable("'sentence' must have a _ where an option goes")
    options = _numbered(fields, ("option1", "option2"))
    prompts = [(before + option, f" {after.strip()}") for option in options]
    return Question(sentence, options, _right(fields, options, first=1), prompts)


def _copa(fields: Fields) -> Question:
    if not (connective := _CONNECTIVES.get(_text(fields, "question"))):
        raise Unusable("'question' must be cause or effect")
    choices = _numbered(fields, ("choice1", "choice2"))
    stem = f"{_text(fields, 'premise').strip().removesuffix('.')} {connective}"
    # The harness puts two spaces here.
    prompts = [(stem, f"  {choice[:1].lower()}{choice[1:]}") for choice in choices]
    return Question(stem, choices, _right(fields, choices), prompts)


def _exam(fields: Fields) -> Question:
    """Reads a question, perhaps on a passage, as in ARC, OpenBookQA, SciQ, RACE, MMLU or a spreadsheet."""
    if isinstance(inner := fields.get("question"), dict):
        fields = {**fields, "question": inner.get("stem"), "choices": inner.get("choices")}
    choices, labels = _choices_and_labels(fields)
    right = len(choices) - 1 if "distractor1" in fields else _right(fields, choices, labels)
    if "question_stem" in fields:
        return _continued(_text(fields, "question_stem"), choices, right)
    passage = next((f"{fields[x].lstrip()}\n" for x in _PASSAGE_FIELDS if isinstance(fields.get(x), str)), "")
    group = fields.get("subject")
    stem = f"{passage}Question: {_text(fields, 'question')}\nAnswer:"
    return _continued(stem, choices, right, group=str(group) if group else None)


def _choices_and_labels(fields: Fields) -> tuple[list[str], list[str]]:
    if "distractor1" in fields:
        return _numbered(fields, [*_series(fields, "distractor", 1), "correct_answer"]), []
    name = next((name for name in ("choices", "options") if name in fields), None)
    if not name:
        return _numbered(fields, ascii_lowercase), []
    values = fields[name]
    if isinstance(values, list) and all(isinstance(each, dict) for each in values):
        values = {key: [each.get(key) for each in values] for key in ("text", "label")}
    if not isinstance(values, dict):
        return _texts(values, name), []
    if "text" not in values:  # Such as {"A": ..., "B": ...}.
        return _texts(list(values.values()), name), list(values)
    choices = _texts(values["text"], name)
    labels = values.get("label")
    return choices, list(map(str, labels[: len(choices)])) if isinstance(labels, list) else []


_LAYOUTS: dict[tuple[str, ...], Callable[[Fields], Question]] = {
    ("sentence_good", "sentence_bad"): _minimal_pair,
    ("endings",): _hellaswag,
    ("ending0", "ending1"): _swag,
    ("goal", "sol1", "sol2"): _piqa,
    ("sentence", "option1", "option2"): _winogrande,
    ("premise", "choice1", "choice2"): _copa,
    ("question", "choices"): _exam,
    ("question", "options"): _exam,
    ("question", "a", "b"): _exam,
    ("question", "answerkey"): _exam,
    ("question", "distractor1", "correct_answer"): _exam,
    ("question_stem", "choices"): _exam,
}


def _in_lower_case(fields: Fields) -> Fields:
    return {name.strip().lower(): value for name, value in fields.items()}


def is_question(fields: Fields) -> bool:
    fields = _in_lower_case(fields)
    return any(all(name in fields for name in names) for names in _LAYOUTS)


def question_of(fields: Fields) -> Question:
    """Returns a row's question. It raises `Unusable`, with the cause, if the row holds none."""
    fields = _in_lower_case(fields)
    for names, read in _LAYOUTS.items():
        if all(name in fields for name in names):
            question = read(fields)
            try:
                "".join([question.stem, *question.choices]).encode()
            except UnicodeError:
                raise Unusable("its text is not valid Unicode") from None
            return question
    raise Unusable("it needs a question with choices and an answer, or fields such as HellaSwag's, SWAG's or BLiMP's")
