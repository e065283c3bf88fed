"""The tasks of SuperGLUE that are classification or choice, as rows that lmkiln's tasks read."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.reading.rows import read_rows, refusal
from lmkiln.util.events import Reporter

Fields = Mapping[str, Any]
Reshape = Callable[[Fields], list[dict[str, Any]]]


def _pair(first: str, second: str, label: Any) -> dict[str, Any]:
    return {"sentence1": first, "sentence2": second, "label": int(label) if isinstance(label, bool) else label}


def boolq(row: Fields) -> list[dict[str, Any]]:
    return [_pair(row["question"], row["passage"], row["label"])]


def entailment(row: Fields) -> list[dict[str, Any]]:
    return [_pair(row["premise"], row["hypothesis"], row["label"])]


def wic(row: Fields) -> list[dict[str, Any]]:
    return [_pair(f"{row['word']}: {row['sentence1']}", f"{row['word']}: {row['sentence2']}", row["label"])]


def wsc(row: Fields) -> list[dict[str, Any]]:
    """The pronoun is marked, since a text may have it twice."""
    spans = row.get("target", row)
    words = row["text"].split()
    words[spans["span2_index"]] = f"* {words[spans['span2_index']]} *"
    return [_pair(" ".join(words), f"{spans['span2_text']} is {spans['span1_text']}.", row["label"])]


def multirc(row: Fields) -> list[dict[str, Any]]:
    """Each possible answer is a row. The original files nest them all under their passage."""
    if "paragraph" in row:
        return [_pair(f"{row['question']} {row['answer']}", row["paragraph"], row["label"])]
    passage = row["passage"]
    return [
        _pair(f"{question['question']} {answer['text']}", passage["text"], answer["label"])
        for question in passage["questions"]
        for answer in question["answers"]
    ]


def reshaped(path: Path, reshape: Reshape) -> Iterator[dict[str, Any]]:
    corpus = Corpus.find([str(path)], ReadOptions(), Reporter())
    for file in corpus.files:
        for row in read_rows(file, corpus.options, corpus.reporter):
            if row.damage:
                raise refusal(file, row, row.damage)
            try:
                yield from reshape(row.fields) if row.fields else ()
            except (LookupError, TypeError, AttributeError) as error:
                raise refusal(file, row, f"it is not in this task's layout ({error})") from None
