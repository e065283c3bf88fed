"""Questions with choices, as records."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from typing import Any

from lmkiln.config.limits import MAX_TEXT_CHARACTERS
from lmkiln.data.preparing.records import CorpusRecords
from lmkiln.data.reading import Record
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.reading.rows import Unusable
from lmkiln.tasks.questions.layouts import is_question, question_of
from lmkiln.tasks.questions.reader import rows_with_questions
from lmkiln.tasks.recognition import Claim, FileSample, Fit
from lmkiln.util.errors import InputError
from lmkiln.util.files import name_for


class QuestionRecords(CorpusRecords):
    """A record's fields are its `stem`, `choices` and `right`, whatever the file's layout."""

    @property
    def name(self) -> str:
        return name_for("questions", self.corpus.name)

    def __iter__(self) -> Iterator[Record]:
        if self.corpus.options.column:
            raise InputError("A question's layout is told from its fields. Leave out --data.column.")
        for file, question in islice(rows_with_questions(self.corpus), self.corpus.options.limit):
            if isinstance(question, str):
                yield Record((), dropped=question)
                continue
            fields = {name: value for name, value in asdict(question).items() if name in ("stem", "choices", "right")}
            texts = tuple(text[:MAX_TEXT_CHARACTERS] for text in (question.stem, *question.choices))
            yield Record(texts, group=file.source, fields=fields)


def shown_records(corpus: Corpus) -> Iterator[dict[str, Any] | str]:
    return (record.dropped or dict(record.fields or {}) for record in QuestionRecords(corpus))


def recognise(sample: FileSample) -> Claim | None:
    """A classifier would learn the answer's place from the question alone."""
    if not (sample.rows and is_question(sample.rows[0].fields)):
        return None
    try:
        question_of(sample.rows[0].fields)
    except Unusable:
        return Claim(Fit.POSSIBLE)
    has_whole_text = sample.column("text", "content")
    return Claim(Fit.PLAIN if has_whole_text else Fit.EXCLUSIVE, "questions with choices")
