"""Reads files of questions."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.reading.rows import Unusable, read_rows, refusal
from lmkiln.data.reading.types import SourceFile
from lmkiln.tasks.questions.layouts import Question, is_question, question_of
from lmkiln.tasks.recognition import FileSample
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter

MOST_IN_VALIDATION = 2000  # Of one set. The standard error of its accuracy is then about one point.


def holds_questions(corpus: Corpus) -> bool:
    """Tells whether the data's first row is a question with choices, unless the user has named a column."""
    file = corpus.files[0]
    if file.format == "text" or file.holds_tokens or corpus.options.column:
        return False
    rows = FileSample.of(file, corpus.options).rows
    return bool(rows) and is_question(rows[0].fields)


def rows_with_questions(corpus: Corpus) -> Iterator[tuple[SourceFile, Question | str]]:
    """Yields for each row its file, and its question or the ledger's word for why it is dropped."""
    for file in corpus.files:
        if file.format == "text" or file.holds_tokens:
            raise InputError(f"{file.name} is not a table of questions. Give JSON Lines, CSV or Parquet.")
        for row in read_rows(file, corpus.options, corpus.reporter):
            try:
                if row.damage:
                    raise Unusable(row.damage)
                question = question_of(row.fields) if row.fields else None
            except Unusable as error:
                if not corpus.options.skip_damaged:
                    raise refusal(file, row, str(error)) from None
                yield file, "damaged"
                continue
            if question is None or question.right is None:
                yield file, "unlabelled" if question else "empty"
            else:
                yield file, question


def questions_in(corpus: Corpus) -> Iterator[Question]:
    """Yields the questions that have an answer, and counts the others in a notice."""
    counts = {"answered": 0, "damaged": 0, "unlabelled": 0, "empty": 0}
    for _, found in islice(rows_with_questions(corpus), corpus.options.limit):
        counts[found if isinstance(found, str) else "answered"] += 1
        if not isinstance(found, str):
            yield found
    if not counts["answered"]:
        raise InputError(f"No row of {corpus.about} is a whole question with its answer.")
    if counts["damaged"]:
        corpus.reporter.notice(f"Damaged questions that were skipped: {counts['damaged']:,}.")
    if counts["unlabelled"]:
        corpus.reporter.notice(f"Questions with no answer, which were skipped: {counts['unlabelled']:,}.")


def question_sets(sources: Sequence[str], reporter: Reporter) -> dict[str, list[Question]]:
    """Returns an evenly spaced sample of each source's questions, under a name that a metric can have."""
    sets: dict[str, list[Question]] = {}
    for number, source in enumerate(sources, 1):
        corpus = Corpus.find([source], ReadOptions(), reporter)
        total = sum(1 for _ in questions_in(corpus))
        size = min(total, MOST_IN_VALIDATION)
        wanted = {place * total // size for place in range(size)}
        name = re.sub(r"\W+", "_", Path(source).name.partition(".")[0].lower()).strip("_")
        name = f"{name}_{number}" if name in sets or not name else name
        sets[name] = [question for place, question in enumerate(questions_in(corpus)) if place in wanted]
    return sets
