"""Tells lmkiln's own files from the user's. A usual name, such as `model` or `data`, is no proof.

A file is lmkiln's if it is one of these:
- staged, under a hidden name with a random part;
- in a cache entry, which is named by a hash and has an entry's layout;
- one of a run's own files, in a folder that lmkiln marked as a run after seeing that none of their names was taken;
- listed in its folder's record, and unchanged since.
"""

import re
from contextlib import suppress
from pathlib import Path

from lmkiln.util.files.contents import read_json, sampled_checksum

STAGING_PREFIX = ".staging-"
RUN_MARKER = ".lmkiln-run.json"
FOLDER_RECORD = ".lmkiln-files.json"
GIVEN_DATA = re.compile(r"given-[0-9a-f]{16}\.jsonl")

# The names in a run folder that a run writes or replaces.
RUN_NAMES = re.compile(
    r"run\.toml|(plan|data|hub|summary)\.json|(metrics|history|notices|stream-\d+)\.jsonl|held-out\.bin|report\.html"
    r"|(worker(-\d+)?|tensorboard|wandb)\.log|wandb-id|model|tokenizer|checkpoints"
    f"|{GIVEN_DATA.pattern}"
)
# Other programs add files to these for a run. They may be the user's too.
_SHARED_RUN_FOLDERS = ("slurm", "tensorboard", "wandb", "milestones")
_IN_A_RUN_FOLDER = re.compile(
    r"checkpoints/step-\d+/(state\.json|(model|optimizer|best|average)\.safetensors)|slurm/try-again"
    r"|tokenizer/[^/]+|tensorboard/events\.out\.tfevents\.[^/]+\.lmkiln"
)
_STAGED = re.compile(re.escape(STAGING_PREFIX) + r"[0-9a-f]{12,}")
_NOTES_OF_RANKS = re.compile(r"(.*/)?\.ranks(-[0-9a-f]{20})?/((request|answer)-\d+-)?[0-9a-f]{32}(/[^/]+)?", re.DOTALL)
_DOWNLOADED = re.compile(r"index\.json|[0-9a-f]{24}|.*\.[0-9a-f]{8}\.part")


def given_data_name(digest: str) -> str:
    """Returns the name of a run's copy of data that was given in memory."""
    return f"given-{digest[:16]}.jsonl"


def is_ours(file: Path) -> bool:
    """Tells whether lmkiln can show that it wrote this file."""
    file = file.absolute()
    if any(is_staged(each) for each in (file, *file.parents)) or _NOTES_OF_RANKS.fullmatch(file.as_posix()):
        return True
    if file.is_symlink():
        return False
    if _is_claim(file) or is_cache_entry(file):
        return True
    for folder in file.parents:
        name = file.relative_to(folder).as_posix()
        record = record_of(folder)
        if record is not None:
            return name == FOLDER_RECORD or (name in record and record[name] == sampled_checksum(file))
        if is_run(folder):
            return name == RUN_MARKER or _is_run_file(name)
        if is_cache_entry(folder):
            return folder.parent.name == "data" or bool(_DOWNLOADED.fullmatch(name))
    return False


def is_staged(path: Path) -> bool:
    return bool(_STAGED.fullmatch(path.name))


def record_of(folder: Path) -> dict[str, str] | None:
    """Returns the checksum of each file that lmkiln last published in this folder, or None if it has no record."""
    with suppress(OSError, ValueError, TypeError):
        record = dict(read_json(folder / FOLDER_RECORD))
        # The folder may come from someone else, so its record must not reach outside it.
        return {name: value for name, value in record.items() if is_inside(folder, name)}
    return None


def is_inside(folder: Path, name: str) -> bool:
    """Tells whether this relative name stays within the folder, with no `..` or link that leads out."""
    return (folder / name).parent.resolve() == folder.resolve() / Path(name).parent and not Path(name).is_absolute()


def is_run(folder: Path) -> bool:
    """Tells whether the folder is a run's. Runs of format version 1 have no marker, and are known by their plan."""
    with suppress(OSError):
        if (folder / RUN_MARKER).is_file():
            return True
        return (folder / "run.toml").is_file() and b'"format_version"' in (folder / "plan.json").read_bytes()
    return False


def belongs_to_a_run(path: Path) -> bool:
    """Tells whether this is a file or folder that a run keeps at the top of its own folder."""
    return bool(RUN_NAMES.fullmatch(path.name) or path.name in _SHARED_RUN_FOLDERS) and is_run(path.parent)


def _is_run_file(name: str) -> bool:
    return bool(RUN_NAMES.fullmatch(name) or _IN_A_RUN_FOLDER.fullmatch(name))


def _is_claim(file: Path) -> bool:
    """Tells whether this is a claim's owner file or lock. They come before a run's marker, so their content tells."""
    if file.name == ".owner":
        return b'"pid"' in file.read_bytes()
    return file.name == ".lock" and not file.stat().st_size


def is_cache_entry(path: Path) -> bool:
    """Tells whether this file or folder has the name, the place and the content of an entry in the cache."""
    with suppress(OSError, ValueError, TypeError):
        return _has_the_layout_of_an_entry(path) and not path.is_symlink()
    return False


def _has_the_layout_of_an_entry(path: Path) -> bool:
    group = path.parent.name
    if group == "data" and re.fullmatch(r"[a-z]+-[0-9a-f]{20}", path.name):
        names = {each.name for each in path.iterdir() if not each.name.startswith(".")}
        return not names or not names.isdisjoint({"about.json", "manifest.json"})
    if group == "downloads" and re.fullmatch(r"[0-9a-f]{24}", path.name):
        return any(_DOWNLOADED.fullmatch(each.name) or is_staged(each) for each in path.iterdir())
    if group == "downloads" and "@" in path.name:  # The commit that a name on the Hub stands for.
        return path.stat().st_size < 10**7 and set(read_json(path)) == {"repo", "commit", "files"}
    if group == "kernels":
        return bool(re.fullmatch(r"[0-9a-f]{24}\.so", path.name))
    if group == "named-code":
        return bool(re.fullmatch(r"[0-9a-f]{20}\.json", path.name))
    if group == "demo" and re.fullmatch(r"python-3\.\d+\.txt", path.name):
        return b"Assert statements are a convenient way" in path.read_bytes()  # From Python's reference manual.
    return False
