"""What a run remembers of its data, so that resuming on other data is refused with the difference."""

from pydantic import BaseModel

from lmkiln.config.plan import FORMAT_VERSION
from lmkiln.data.reading import fingerprint
from lmkiln.data.reading.containers.kinds import available_kinds
from lmkiln.data.reading.corpus import Corpus
from lmkiln.util.errors import InputError

_HASH_EACH_FILE_BELOW = 200_000_000
_SHOWN = 5


class DataIdentity(BaseModel):
    """Identifies a run's data. The run stores it."""

    corpora: list[str]  # Each one's hash.
    files: dict[str, tuple[int, str]]  # Size and, for a small corpus, hash.
    prepared: list[str] = []  # Digests of the ids. Large files are known by their times, which copying changes.
    version: int = 1  # The format version that the run began with. It goes on reading its data by those rules.
    containers: list[str] = []  # The kinds of document and archive that could be unpacked when it began.

    @classmethod
    def of(cls, corpora: list[Corpus]) -> "DataIdentity":
        files = {}
        for corpus in corpora:
            small = corpus.stored_bytes < _HASH_EACH_FILE_BELOW
            for file in corpus.files:
                files[file.name] = file.size, fingerprint([file], corpus.reporter)[:12] if small else ""
        names = [corpus.name for corpus in corpora]
        return cls(corpora=names, files=files, version=FORMAT_VERSION, containers=available_kinds())

    def check_files(self, corpora: list[Corpus], stream: bool) -> None:
        """Raises an error that lists the changes, if the files are not those that the run started with."""
        if self.corpora == [corpus.name for corpus in corpora]:
            return
        before = self.files
        now = DataIdentity.of(corpora).files
        if stream or sorted(before.values()) != sorted(now.values()):
            changes = [f"new: {name}" for name in now if name not in before]
            changes += [f"missing: {name}" for name in before if name not in now]
            changes += [
                f"changed: {name} ({before[name][0]:,} bytes then, {size:,} now)"
                for name, (size, _) in now.items()
                if before.get(name, now[name]) != now[name]
            ]
            raise _changed(changes or ["the files' times or contents differ"])

    def check_prepared(self, digests: list[str]) -> None:
        """Raises if the data has given other ids than it did when the run started."""
        if digests != self.prepared:
            raise _changed(["the files have their old sizes, but give other tokens"])


def _changed(changes: list[str]) -> InputError:
    shown = changes[:_SHOWN]
    if len(changes) > _SHOWN:
        shown.append(f"and {len(changes) - _SHOWN} more")
    lines = "".join(f"  {line}\n" for line in shown)
    return InputError(
        f"The data has changed since this run started:\n{lines}"
        "Put the data back to resume, or give another --out for a new run."
    )
