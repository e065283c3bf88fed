"""Tells a user who gave one task another's data which task that is."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.reading.types import SourceFile
from lmkiln.tasks import TASKS
from lmkiln.tasks.recognition import FileSample, Fit
from lmkiln.tasks.spec import TaskSpec
from lmkiln.util.errors import InputError

# Only so many are looked at, so that the check costs the same for any amount of data.
_MOST_SOURCES = 8
_MOST_FILES_OF_A_SOURCE = 5
_FOR_DAMAGE = "--data.skip-damaged"

_Source = tuple[list[SourceFile], ReadOptions]


class _Misfit(NamedTuple):
    """A file that suits other tasks better than the one that was given it."""

    file: SourceFile
    fit: Fit
    about: str  # What it holds, and for which tasks.
    is_readable: bool  # By the task that was given it.


class WrongTask:
    """Watches over the data that one task is given. A user's own task may read anything, so it is left alone."""

    def __init__(self, spec: TaskSpec) -> None:
        self._spec = spec
        self._sources: list[_Source] = []

    def watch(self, corpus: Corpus) -> list[_Source]:
        """Takes note of a few evenly spaced files of each source, for `explaining`, and returns the new notes."""
        if self._spec not in TASKS.values():
            return []
        by_source = defaultdict(list)
        for file in corpus.files:
            by_source[file.source].append(file)
        sources = []
        for files in islice(by_source.values(), _MOST_SOURCES - len(self._sources)):
            count = min(len(files), _MOST_FILES_OF_A_SOURCE)
            sources.append(([files[number * len(files) // count] for number in range(count)], corpus.options))
        self._sources += sources
        return sources

    def refuse_others_data(self, corpus: Corpus) -> None:
        """Watches the corpus, and raises if most of a source could only be trained on wrongly."""
        for files, options in self.watch(corpus):
            if options.column or options.format == "text":  # The user has said what to read.
                continue
            misfits = [self._misfit(file, options) for file in files]
            refused = [misfit for misfit in misfits if misfit and misfit.fit == Fit.EXCLUSIVE]
            if 2 * len(refused) > len(files):
                file = refused[0].file
                option = "--data.format text" if file.format == "text" else "--data.column"
                raise InputError(
                    f"{file.name} holds {refused[0].about}.\n"
                    f"To use it for this task all the same, say what to read with {option}."
                )

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Adds the right task to an error about a file that this task can't read, in place of any talk of damage."""
        try:
            yield
        except InputError as error:
            message = str(error)
            for files, options in self._sources:
                for file in files:
                    misfit = self._misfit(file, options) if file.name in message else None
                    if misfit and not misfit.is_readable and misfit.about not in message:
                        raise InputError(_with_the_right_task(message, misfit)) from None
            raise

    def _misfit(self, file: SourceFile, options: ReadOptions) -> _Misfit | None:
        sample = FileSample.of(file, options)
        own = self._spec.recognise(sample)
        claims = {name: claim for name, spec in TASKS.items() if (claim := spec.recognise(sample))}
        best = max(claims.values(), key=lambda claim: claim.fit, default=None)
        if not best or best.fit == Fit.POSSIBLE or (own and own.fit == best.fit):
            return None
        commands = " or ".join(f"`lmkiln train {name}`" for name, claim in claims.items() if claim == best)
        return _Misfit(file, best.fit, f"{best.holds}, which is data for {commands}", own is not None)


def _with_the_right_task(message: str, misfit: _Misfit) -> str:
    pointer = f"{misfit.file.name} seems to hold {misfit.about}."
    if "damaged" not in message:
        return f"{message}\n{pointer}"
    # The first line of a damaged record's error says what was expected there, which is still worth knowing.
    cause = message.partition("\n")[0]
    return f"{cause}\n{pointer}" if _FOR_DAMAGE in message else pointer
