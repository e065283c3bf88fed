"""Leaves out the pairs whose target is all but a copy. A short run learns more from those that rewrite."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lmkiln.data.preparing.records import Records
from lmkiln.data.reading import Record
from lmkiln.data.reading.corpus import Corpus
from lmkiln.tasks.simplify.measures import changed_share
from lmkiln.util.files import name_for


@dataclass(frozen=True)
class WithoutNearCopies:
    """Yields the same records, and marks as dropped those in which less than `least_change` differs."""

    records: Records
    least_change: float

    @property
    def corpora(self) -> Sequence[Corpus]:
        return self.records.corpora

    @property
    def name(self) -> str:
        return name_for("without near copies", self.records.name, self.least_change)

    def __iter__(self) -> Iterator[Record]:
        for record in self.records:
            is_copy = not record.dropped and changed_share(*record.texts[:2]) < self.least_change
            yield record._replace(dropped="near_copy") if is_copy else record
