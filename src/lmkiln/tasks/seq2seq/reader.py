"""Text by language: pairs from line-aligned files or tables, and text in one language. Each direction is a group."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, zip_longest

from lmkiln.config.languages import language_of, same_language, spelt_as, split_language
from lmkiln.config.limits import MAX_DOCUMENT_CHARACTERS
from lmkiln.config.options import ReadOptions
from lmkiln.data.preparing.records import PlainRecords
from lmkiln.data.reading import Record
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.reading.types import FirstReading
from lmkiln.data.tokenizers.frames import Direction
from lmkiln.tasks.seq2seq.pair_columns import read_paired
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter
from lmkiln.util.files import name_for


@dataclass(frozen=True)
class Part:
    """Some data of one direction: a set of aligned files, a table, or text in one language."""

    direction: Direction
    corpora: list[Corpus]
    read: Callable[[], Iterator[Record]]
    is_paired: bool = True
    columns: str | None = None  # Tells the cache of a choice of columns that format version 1 would not have made.

    @property
    def group(self) -> tuple[Direction, bool]:
        return self.direction, self.is_paired


class ParallelRecords:
    """Yields the parts' records, each with its number in `groups`. Validation data is given the training data's."""

    def __init__(self, parts: Sequence[Part], groups: list[tuple[Direction, bool]] | None = None) -> None:
        self._parts = parts
        self.groups = groups or list(dict.fromkeys(part.group for part in parts))
        self._numbers = [self._number(part) for part in parts]

    def _number(self, part: Part) -> int:
        """Returns the number of the part's group. A part that doesn't name its languages joins the one that fits."""
        if part.group in self.groups:
            return self.groups.index(part.group)
        fitting = [
            number
            for number, (direction, is_paired) in enumerate(self.groups)
            if is_paired == part.is_paired
            and all(
                not mine or same_language(mine, theirs) for mine, theirs in zip(part.direction, direction, strict=True)
            )
        ]
        if len(fitting) == 1:
            return fitting[0]
        names = ", ".join(_name(direction) for direction, _ in self.groups)
        raise InputError(
            f"The validation data {part.corpora[0].about} is {_name(part.direction)}, which is not one of the "
            f"training data's: {names}. Give a file's language as in hi=FILE."
        )

    @property
    def corpora(self) -> Sequence[Corpus]:
        return [corpus for part in self._parts for corpus in part.corpora]

    @property
    def name(self) -> str:
        parts = [(part.group, [each.name for each in part.corpora]) for part in self._parts]
        return name_for(self._numbers, parts, *(part.columns for part in self._parts if part.columns))

    def __iter__(self) -> Iterator[Record]:
        for part, number in zip(self._parts, self._numbers, strict=True):
            yield from (record._replace(group=number) for record in part.read())


def in_one_spelling(parts: Sequence[Part]) -> list[Part]:
    """Returns the parts with each language spelt as it is first, so that en and eng_Latn make one direction."""
    known: list[str] = []

    def spelt(code: str | None) -> str | None:
        if code:
            code = spelt_as(code, known)
            known.append(code)
        return code

    return [replace(part, direction=(spelt(part.direction[0]), spelt(part.direction[1]))) for part in parts]


def _name(direction: Direction) -> str:
    return "-".join(code or "unnamed" for code in direction)


@dataclass(frozen=True)
class PartFinder:
    """Turns the files that the user named into parts, and finds their languages."""

    reading: ReadOptions
    languages: Direction  # Those given as options. They win over a file's name, but not over hi=FILE.
    reporter: Reporter
    first_reading: FirstReading | None = None
    on_found: Callable[[Corpus], None] = lambda corpus: None

    @property
    def only_short(self) -> bool:
        """Whether the run began when only two letters in a name were taken for a language."""
        return bool(self.first_reading and self.first_reading.version == 1)

    def _find(self, source: str, documents: str = "line") -> tuple[str | None, Corpus]:
        language, place = split_language(source)
        reading = self.reading.model_copy(update={"documents": documents})
        corpus = Corpus.find([place], reading, self.reporter, known=self.first_reading)
        self.on_found(corpus)
        return language, corpus

    def _side(self, source: str, given: str | None) -> tuple[str | None, Corpus]:
        language, corpus = self._find(source)
        return language or given or language_of(corpus.files[0].name, self.only_short), corpus

    def aligned(self, sources: Sequence[str], targets: Sequence[str], references: Sequence[str] = ()) -> list[Part]:
        """Returns a part for each file of sources and its file of targets. References are further targets."""
        if references and not targets:
            targets = references[:1]
            references = references[1:]
        parts = []
        for source, target in zip(sources, targets, strict=True):
            sides = [self._side(source, self.languages[0])]
            sides += [self._side(name, self.languages[1]) for name in (target, *references)]
            corpora = [corpus for _, corpus in sides]
            parts.append(Part((sides[0][0], sides[1][0]), corpora, partial(aligned_records, corpora)))
        return parts

    def tables(self, sources: Sequence[str]) -> list[Part]:
        """Returns a part for each table of pairs."""
        parts = []
        for _, corpus in map(self._find, sources):
            for file in corpus.files:
                direction, _ = read_paired(file, corpus.options, self.reporter, self.languages, self.only_short)
                one = replace(corpus, files=[file])
                read = partial(_table_records, one, self.languages, self.only_short)
                parts.append(Part(direction, [one], read, columns=None if self.only_short else "by any code"))
        return parts

    def monolingual(self, sources: Sequence[str], documents: str) -> list[Part]:
        """Returns a part for each language in each source of plain text."""
        parts = []
        for source in sources:
            given, corpus = self._find(source, documents)
            languages = [given or self.languages[0] or language_of(file.name, self.only_short) for file in corpus.files]
            for language in dict.fromkeys(languages):
                files = [file for file, each in zip(corpus.files, languages, strict=True) if each == language]
                one = replace(corpus, files=files)
                parts.append(Part((language, language), [one], partial(_every_piece, one), is_paired=False))
        return parts


def aligned_records(corpora: Sequence[Corpus]) -> Iterator[Record]:
    """Yields a record for each line number, with that line of every corpus. Their counts must be equal."""
    sides = [iter(PlainRecords(corpus)) for corpus in corpora]
    for number, lines in enumerate(zip_longest(*sides)):
        if not all(lines):
            counts = [number + bool(line) + sum(1 for _ in side) for line, side in zip(lines, sides, strict=True)]
            told = ", ".join(f"{corpus.about} has {count:,}" for corpus, count in zip(corpora, counts, strict=True))
            raise InputError(f"The files have unequal line counts: {told}. Line i of each must belong together.")
        yield Record(tuple(line.texts[0] for line in lines), dropped=lines[0].dropped or lines[1].dropped)


def _table_records(corpus: Corpus, languages: Direction, only_short: bool = False) -> Iterator[Record]:
    _, records = read_paired(corpus.files[0], corpus.options, corpus.reporter, languages, only_short)
    for record in islice(records, corpus.options.limit):
        yield Record(tuple(text[:MAX_DOCUMENT_CHARACTERS] for text in record.texts), dropped=record.dropped)


def shown_pairs(corpus: Corpus) -> Iterator[dict[str, str] | str]:
    """Yields each pair of the tables for `lmkiln records`, or why it is dropped."""
    for file in corpus.files:
        for record in _table_records(replace(corpus, files=[file]), (None, None)):
            yield record.dropped or {"source": record.texts[0], "target": record.texts[1]}


def _every_piece(corpus: Corpus) -> Iterator[Record]:
    """Yields the corpus's documents as records. One of over a megabyte counts as several."""
    return (Record((piece.text,), dropped=piece.dropped) for _, piece in corpus.pieces())
