"""Tells whether a file holds queries with their passages."""

from lmkiln.data.reading.columns import matching
from lmkiln.data.reading.table import Table
from lmkiln.tasks.embed.columns import PASSAGES, POSITIVES, choose_columns
from lmkiln.tasks.recognition import Claim, FileSample, Fit
from lmkiln.util.errors import InputError


def recognise(sample: FileSample) -> Claim | None:
    """Pairs with a score, and questions with answers, suit other tasks as well."""
    if sample.file.format == "text":
        return Claim(Fit.POSSIBLE)
    try:
        columns = choose_columns(Table(sample.file.name, sample.rows), sample.options.column, None)
    except InputError:
        return None
    if columns.is_guess:
        return None
    if columns.query and matching(columns.passage, POSITIVES):
        return Claim(Fit.EXCLUSIVE, "queries with their passages")
    if columns.query and matching(columns.passage, PASSAGES) and not columns.score:
        return Claim(Fit.PLAIN, "queries with their passages")
    return Claim(Fit.POSSIBLE)


def is_plainly_anothers(sample: FileSample) -> bool:
    """Tells whether any task would send a user to itself with this file."""
    from lmkiln.tasks import TASKS  # The registry imports this module.

    claims = (spec.recognise(sample) for spec in TASKS.values())
    return any(claim and claim.fit >= Fit.PLAIN for claim in claims)
