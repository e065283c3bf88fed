"""Decides whose reading of the data `lmkiln records` shows."""

from collections.abc import Iterable

from lmkiln.data.reading.corpus import Corpus
from lmkiln.tasks import TASKS
from lmkiln.tasks.recognition import FileSample, Fit, recognise_text
from lmkiln.tasks.spec import ShownRecord
from lmkiln.util.errors import InputError, did_you_mean


def task_records(corpus: Corpus, task: str | None) -> Iterable[ShownRecord] | None:
    """Returns the records as this task or else the plainly right one reads them. None stands for plain text."""
    if task is None:
        task = _plain_task(FileSample.of(corpus.files[0], corpus.options))
        if task is None:
            return None
        corpus.reporter.say(f"These are the records of `lmkiln train {task}`. --task chooses another.")
    if task not in TASKS:
        raise InputError(f"--task can be {', '.join(TASKS)}, not {task!r}.{did_you_mean(task, TASKS)}")
    records = TASKS[task].records
    return records(corpus) if records else None


def _plain_task(sample: FileSample) -> str | None:
    """Returns the task whose data this plainly is, unless the file can be shown as text with nothing important lost."""
    if sample.file.format == "text":
        return None
    claims = {name: claim.fit for name, spec in TASKS.items() if spec.records and (claim := spec.recognise(sample))}
    best = max(claims, key=claims.__getitem__, default=None)
    if best is None or claims[best] == Fit.POSSIBLE:
        return None
    has_lists = any(isinstance(value, list) for row in sample.rows for value in row.fields.values())
    is_text_plain = bool(sample.asked or sample.column("text")) or not has_lists
    return None if is_text_plain and recognise_text(sample) else best
