"""Prepares tagged data, and finds its tags."""

import unicodedata
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lmkiln.config.limits import MAX_CLASSES
from lmkiln.data.batching.batch import Batch, padded_examples
from lmkiln.data.cache.entries import cached
from lmkiln.data.cache.manifest import Manifest
from lmkiln.data.preparing.example_writer import Encoding
from lmkiln.data.preparing.preparation import Preparation
from lmkiln.data.preparing.records import Records, survey_records
from lmkiln.data.reading.corpus import Corpus
from lmkiln.hub.names import locate
from lmkiln.scoring.findings import Findings
from lmkiln.tasks.example_batches import OwnExampleBatches
from lmkiln.tasks.kinds import config_of_kind, kind_of
from lmkiln.tasks.tag.reader import TaggedRecords, unnamed_numbers
from lmkiln.tasks.tag.tags import OUTSIDE, Tags, tags_of
from lmkiln.tasks.tag.task import Tag
from lmkiln.util.errors import InputError

if TYPE_CHECKING:
    from lmkiln.models.configs import Config

_FEWEST_TEXTS_HELD_OUT_WHOLE = 100  # Of fewer, windows are held out. An estimate, so that validation has ten texts.


class TagBatches(OwnExampleBatches):
    task: Tag
    record_noun = "text"
    tag_counts: dict[str, int]  # How many words of the training data have each tag, as the files spell it.
    _has_few_texts = False

    def records(self, corpus: Corpus) -> TaggedRecords:
        return TaggedRecords(corpus, self.options.data.label, self.task.numbered)

    def prepare(self, preparation: Preparation) -> None:
        task = self.task
        task.numbered = task.options.data.tags or ()
        corpus, valid_corpus = preparation.find()
        records = self.records(corpus)
        self.tag_counts, places = self._count_tags(records)
        if all(tag.isdecimal() for tag in self.tag_counts) and not task.numbered:
            raise unnamed_numbers(corpus.about)
        task.tags = self._as_the_base_has_them(Tags.of(self.tag_counts, places))
        self._tell_of_like_tags(places)
        valid = self.records(valid_corpus) if valid_corpus else None
        if valid:
            self._check_tags(valid)
        surveyed = survey_records(records, valid, self.reporter)
        self._has_few_texts = surveyed.records < _FEWEST_TEXTS_HELD_OUT_WHOLE
        self.store(preparation, records, valid, surveyed)

    def _count_tags(self, records: TaggedRecords) -> tuple[dict[str, int], dict[str, str]]:
        """Returns how many words have each tag, and where the first is."""

        def make(folder: Path) -> Manifest:
            self.reporter.phase("reading")
            counts = Counter[str]()
            places: dict[str, str] = {}
            for number, record in enumerate(records):
                if number % 1000 == 0:
                    self.reporter.progress()
                if record.fields:
                    counts.update(record.fields["tags"])
                    for tag in dict.fromkeys(record.fields["tags"]):
                        places.setdefault(tag, record.fields["place"])
                if len(counts) > MAX_CLASSES:
                    raise InputError(
                        f"{records.corpus.about} has more than the limit of {MAX_CLASSES:,} tags. "
                        "Name the tags' column with --data.label."
                    )
            return {"counts": counts, "places": places}

        # The places name the files, which the records' name leaves out.
        key = ["tags", records.name, records.corpus.about]
        _, found = cached("survey", key, records.corpus.about, make, self.reporter)
        if not found["counts"]:
            raise InputError(f"No word of {records.corpus.about} has a tag. --data.label chooses the tags' column.")
        return found["counts"], found["places"]

    def _tell_of_like_tags(self, places: dict[str, str]) -> None:
        seen: dict[str, str] = {}
        for tag, place in places.items():
            other = seen.setdefault(unicodedata.normalize("NFKC", tag).casefold(), tag)
            if other != tag:
                self.reporter.notice(f"{place}: the tag {tag!r} is taken to be another than {other!r}.")
                return

    def _as_the_base_has_them(self, tags: Tags) -> Tags:
        """A base that can give all of these tags keeps its own, and so its output layer."""
        if not self.options.base:
            return tags
        config = config_of_kind(locate(self.options.base, "model"), self.kind)
        if kind_of(config) != self.kind:
            return tags
        theirs = tags_of(config)
        return theirs if theirs.mark_entities == tags.mark_entities and all(map(theirs.knows, tags.names)) else tags

    def _check_tags(self, records: TaggedRecords) -> None:
        """Tells of tags that the model can't give, and refuses data that has no others."""
        counts, places = self._count_tags(records)
        known = self.task.tags
        unknown = [tag for tag in counts if not known.knows(tag)]
        if not unknown:
            return
        listed = ", ".join(repr(tag[:40]) for tag in unknown[:5]) + ", ..." * (len(unknown) > 5)
        if len(unknown) == len(counts.keys() - {OUTSIDE}):
            raise InputError(
                f"{records.corpus.about} has the tags {listed}, and the model has none of them: it has "
                f"{', '.join(known.names[:5])}{', ...' * (len(known.names) > 5)}. --data.label chooses another column."
            )
        self.reporter.notice(f"{places[unknown[0]]} and on: tags that the model lacks count as missed: {listed}.")

    def records_to_evaluate(self, corpus: Corpus, config: "Config") -> Records:
        self.task.tags = tags_of(config)
        # A published model's outputs are as a rule numbered as its data set's tags were.
        self.task.numbered = getattr(config, "tags_by_number", self.task.tags.names)
        records = super().records_to_evaluate(corpus, config)
        assert isinstance(records, TaggedRecords)
        records = replace(records, trained_on=getattr(config, "tag_column", None))
        self._check_tags(records)
        return records

    def encoding(self, records: Records, for_validation: bool) -> Encoding:
        encoding = super().encoding(records, for_validation)
        piece_length = self.task.length if self._has_few_texts else None
        key = [*encoding.key, self.task.tags.names, piece_length]
        # The records' fields are the reader's own, and it names the file's unused ones itself.
        return replace(encoding, key=key, piece_length=piece_length, name_left_out=lambda: None)

    def dry_batch(self, rows: int, length: int) -> Batch:
        ids = np.random.default_rng(0).integers(0, self.task.tokenizer.size, (rows, length))
        return padded_examples([{"input_ids": row, "labels": np.zeros_like(row)} for row in ids], 0)

    def findings(self) -> Findings:
        return self.task.findings
