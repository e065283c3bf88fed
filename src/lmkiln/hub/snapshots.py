"""Finds the commit that a Hub name means, and downloads the files of it that are needed.

The files go to the Hub client's own cache. The commit and its list of files go to lmkiln's, so that the Hub is asked
about a name only once.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lmkiln.util.errors import InputError, LmkilnError, did_you_mean, first_line
from lmkiln.util.events import Reporter
from lmkiln.util.files import cache_folder, folder_size, read_json, write_json

_SECONDS_TO_ANSWER = 10  # The Hub client's own default for such a request, HF_HUB_ETAG_TIMEOUT.
# sentence-transformers keeps parts of a model in folders such as 1_Pooling. Other folders hold other formats.
_USED_FOLDER = re.compile(r"|\d+_\w+|additional_chat_templates")
SETTINGS_ENDINGS = (".json", ".txt", ".model", ".spm", ".jinja", ".tiktoken", ".codes", ".tokenizer")
# In the order in which transformers looks for them.
_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.safetensors", "adapter_model.bin"),
)


@dataclass(frozen=True)
class Snapshot:
    """A Hub repository at one commit, with those of its files that lmkiln may need."""

    repo: str
    commit: str
    files: list[str]

    @property
    def name(self) -> str:
        return f"{self.repo}@{self.commit}"

    @property
    def folder(self) -> Path:
        return _repo_folder(self.repo) / "snapshots" / self.commit

    @property
    def settings(self) -> list[str]:
        """Lists the small files: the config and the tokenizer."""
        return [file for file in self.files if file.endswith(SETTINGS_ENDINGS)]

    def fetch_settings(self, reporter: Reporter) -> str:
        """Downloads the small files, and returns the local folder, which may still lack the weights."""
        if not self.settings:
            raise InputError(f"{self.repo} has no config or tokenizer that transformers can read. Choose another.")
        for file in self.settings:
            self._fetch(file, f"downloading {self.repo}", reporter)
        return str(self.folder)

    def fetch_weights(self, reporter: Reporter) -> None:
        """Downloads the weights in one format only. Call `fetch_settings` first, which gets any index of shards."""
        for folder in sorted({file[: file.rfind("/") + 1] for file in self.files}):
            first = next((folder + name for name in _WEIGHTS if folder + name in self.files), "")
            wanted = {first}
            if first.endswith(".json"):
                wanted = {folder + shard for shard in read_json(self.folder / first)["weight_map"].values()}
            for file in sorted(wanted.intersection(self.files)):
                self._fetch(file, f"downloading {self.repo}: {file}", reporter)

    def _fetch(self, file: str, phase: str, reporter: Reporter) -> None:
        if (self.folder / file).exists():
            return
        from huggingface_hub import hf_hub_download

        reporter.phase(phase)
        with _explaining_hub_errors(self.name, "model"), _reporting_growth(_repo_folder(self.repo), reporter):
            hf_hub_download(self.repo, file, revision=self.commit, tqdm_class=_progress_bar(reporter))


def is_on_hub(place: str) -> bool:
    """Tells whether a place that `locate` has returned is a Hub name."""
    return not Path(place).exists()


def local_folder(place: str, reporter: Reporter, *, weights: bool) -> str:
    """Returns a local place as it is. For a Hub name, it downloads the model and returns its folder."""
    if not is_on_hub(place):
        return place
    snapshot = pin(place, "model", reporter)
    folder = snapshot.fetch_settings(reporter)
    if weights:
        snapshot.fetch_weights(reporter)
    return folder


def pin(name: str, what: str, reporter: Reporter) -> Snapshot:
    """Returns the commit that NAME or NAME@REVISION meant when it was first used with this cache."""
    with suppress(OSError, ValueError, TypeError):
        return Snapshot(**read_json(_record_file(name)))
    try:
        with _explaining_hub_errors(name, what):
            snapshot = _ask_the_hub(name)
    except InputError as error:
        earlier = downloaded_earlier(name)
        if not earlier or (what == "model" and not set(earlier.files) & set(_WEIGHTS)):
            raise
        reporter.notice(f"{str(error).splitlines()[0]} Using the copy downloaded earlier.")
        return earlier
    with suppress(OSError):  # A cache that can't be written only means asking again.
        _record_file(name).parent.mkdir(parents=True, exist_ok=True)
        for known_as in (name, snapshot.name):
            write_json(_record_file(known_as), asdict(snapshot))
    return snapshot


def downloaded_earlier(name: str) -> Snapshot | None:
    """Returns what the Hub client's cache has under that name, from whichever program. It may be incomplete."""
    repo, revision = _split(name)
    reference = _repo_folder(repo) / "refs" / revision
    commit = reference.read_text(encoding="utf-8").strip() if reference.is_file() else revision
    folder = Snapshot(repo, commit, []).folder
    files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    return Snapshot(repo, commit, _files_in_used_folders(files)) if files else None


def _ask_the_hub(name: str) -> Snapshot:
    from huggingface_hub import HfApi, hf_hub_download

    repo, revision = _split(name)
    info = HfApi().model_info(repo, revision=revision, timeout=_SECONDS_TO_ANSWER)
    snapshot = Snapshot(repo, str(info.sha), _files_in_used_folders([each.rfilename for each in info.siblings or []]))
    # A gated model lists its files to anyone, and only a download is refused. This one also notes in the client's
    # cache what the branch points to, without which `hf cache prune` would delete the model.
    if snapshot.settings:
        hf_hub_download(repo, snapshot.settings[0], revision=revision, tqdm_class=_progress_bar(Reporter()))
    return snapshot


def _files_in_used_folders(files: list[str]) -> list[str]:
    return sorted(file for file in files if _USED_FOLDER.fullmatch(file.rpartition("/")[0]))


def _split(name: str) -> tuple[str, str]:
    """Returns the repository and the revision of NAME or NAME@REVISION."""
    repo, _, revision = name.partition("@")
    return repo, revision or "main"


def _record_file(name: str) -> Path:
    """Returns the file that holds the name's commit. `lmkiln cache` lists it under this file name."""
    return cache_folder() / "downloads" / "@".join(_split(name)).replace("/", "--")


def _repo_folder(repo: str) -> Path:
    """Returns the repository's folder in the Hub client's cache."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser().absolute() / f"models--{repo.replace('/', '--')}"


def _progress_bar(reporter: Reporter) -> Any:
    """Returns a tqdm class that draws nothing, and reports instead."""
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    furthest = 0.0

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **named: Any) -> None:
            super().__init__(*arguments, **named | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            nonlocal furthest  # A file may have two bars: one for bytes received, and one for bytes written.
            self.n += n or 0
            if self.total:
                furthest = max(furthest, min(1.0, self.n / self.total))
                reporter.progress(furthest)
            else:
                reporter.progress()

    return Bar


@contextmanager
def _reporting_growth(folder: Path, reporter: Reporter) -> Iterator[None]:
    """Reports progress whenever the folder grows.

    While another job downloads the same file, this one waits silently for a lock. That is not a stall.
    """
    done = threading.Event()

    def watch() -> None:
        size = folder_size(folder)
        while not done.wait(1):
            before = size
            size = folder_size(folder)
            if size != before:
                reporter.progress()

    threading.Thread(target=watch, daemon=True, name="download").start()
    try:
        yield
    finally:
        done.set()


@contextmanager
def _explaining_hub_errors(name: str, what: str) -> Iterator[None]:
    """Turns the Hub client's errors into a cause and a fix."""
    from huggingface_hub import constants, errors

    repo, revision = _split(name)
    page = f"{constants.ENDPOINT}/{repo}"
    try:
        yield
    except errors.GatedRepoError:
        raise InputError(
            f"{repo} is gated, and you have no access to it.\n"
            f"Ask for access at {page}, then log in to that account with `hf auth login`, or set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(
            f"{repo} has no branch, tag or commit {revision}.\nIts history is at {page}/commits/main"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        spellings = list(map(str, Path().glob("*")))
        if what == "tokenizer":
            spellings.append("bytes")
        raise InputError(
            f"There is no {what} {repo}, in a folder or on the Hub.{did_you_mean(repo, spellings)}\n"
            "Check the spelling. For a private one, log in with `hf auth login`."
        ) from None
    except Exception as error:  # The client's network errors have no common class.
        if isinstance(error, OSError) and error.errno:
            raise LmkilnError(
                f"{repo} could not be saved in {constants.HF_HUB_CACHE}: {error.strerror}.\n"
                "Make room there, or set HF_HOME to another folder."
            ) from None
        cause = first_line(error).rstrip(".") or type(error).__name__
        raise InputError(
            f"{repo} could not be downloaded from the Hub: {cause}.\n"
            "No folder has that name either. Check the spelling and the network. For a machine without a network, "
            "run `lmkiln prepare` on one that shares its caches."
        ) from error
