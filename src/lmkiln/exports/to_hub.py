"""Uploads a model folder to the Hugging Face Hub, in one commit."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelCard, get_token
from huggingface_hub.errors import RepositoryNotFoundError

from lmkiln.config.commands import ExportOptions
from lmkiln.util.errors import InputError, LmkilnError, first_line
from lmkiln.util.events import Reporter
from lmkiln.util.files.atomic import files_in

_CARD = "README.md"
_TAG = "lmkiln"
_WEIGHTS = re.compile(r"(adapter/)?(adapter_)?model.*\.(safetensors|safetensors\.index\.json|onnx|onnx\.data|bin)")
_MADE_BY_THE_HUB = {".gitattributes"}


def check_request(options: ExportOptions) -> None:
    """Refuses what can be refused before the model is looked at."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", options.out or "", re.ASCII):
        raise InputError(f"--out {options.out} is not a name on the Hub. Give OWNER/NAME.")
    if not get_token():
        raise InputError("Uploading needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")


def upload(folder: Path, options: ExportOptions, reporter: Reporter) -> dict[str, Any]:
    """Uploads all but the hidden files. An existing repository must be empty, or hold an earlier upload."""
    repo = str(options.out)
    hub = HfApi()
    names = [file.relative_to(folder).as_posix() for file in files_in(folder) if file.is_file()]
    names = [name for name in names if "/." not in f"/{name}" and not re.search(r"\.saved(-\d+)?$", name)]
    reporter.phase("uploading", opaque=True)
    with _explaining(repo):
        earlier = _earlier_files(hub, repo, options.public)
        card = _card(folder, repo, options, hub, reporter)
        operations: list[Any] = [CommitOperationAdd(_CARD, str(card).encode())]
        operations += [CommitOperationAdd(name, folder / name) for name in names if name != _CARD]
        # Weights that an earlier upload split otherwise would be loaded in place of the new ones.
        operations += [
            CommitOperationDelete(name) for name in earlier if _WEIGHTS.fullmatch(name) and name not in names
        ]
        address = hub.create_repo(repo, private=not options.public, exist_ok=True)
        hub.create_commit(repo, operations, commit_message="Upload a model with lmkiln")
    size = sum((folder / name).stat().st_size for name in names)
    return {"out": repo, "format": "hub", "url": str(address), "private": not options.public, "bytes": size}


def _earlier_files(hub: HfApi, repo: str, is_public: bool) -> list[str]:
    """Returns the files of the repository, unless uploading to it would expose this model or replace another's."""
    try:
        found = hub.model_info(repo)
    except RepositoryNotFoundError:
        return []
    if not (found.private or is_public):
        raise InputError(f"{repo} exists, and is public. Give --public, or another --out.")
    if found.private and is_public:
        raise InputError(f"{repo} exists, and is private. Leave out --public, or change that in its settings first.")
    names = [each.rfilename for each in found.siblings or () if each.rfilename not in _MADE_BY_THE_HUB]
    if names and _TAG not in (found.tags or ()):
        raise InputError(f"{repo} holds files that lmkiln didn't upload, such as {names[0]}. Give another --out.")
    return names


def _card(folder: Path, repo: str, options: ExportOptions, hub: HfApi, reporter: Reporter) -> ModelCard:
    """Returns the folder's card, with code that loads the model by its new name, and with its licence and language."""
    text = (folder / _CARD).read_text(encoding="utf-8-sig") if (folder / _CARD).is_file() else f"# {repo}\n"
    text = text.replace("To use it, from inside this folder:", "To use it:")
    text = re.sub(r'(model=|from_pretrained\(|SentenceTransformer\()"\."', rf'\1"{repo}"', text)
    card = ModelCard(text)
    data = card.data
    base: Any = {}
    if isinstance(data.get("base_model"), str):
        with suppress(RepositoryNotFoundError):
            base = hub.model_info(data.get("base_model")).card_data or {}
    data["license"] = options.license or data.get("license") or base.get("license")
    data["language"] = options.language or data.get("language") or base.get("language")
    data["tags"] = list(dict.fromkeys([*(data.get("tags") or ()), _TAG]))
    data["model_name"] = repo.partition("/")[2]
    for name in ("license", "language"):
        if not data.get(name):
            reporter.notice(f"The model's card names no {name}. --{name} adds one.")
    return card


@contextmanager
def _explaining(repo: str) -> Iterator[None]:
    """The Hub's client raises its own errors, those of its HTTP library, and ValueError for a card that it rejects."""
    try:
        yield
    except (LmkilnError, MemoryError):
        raise
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            raise InputError(
                f"The Hub refuses to let this token write to {repo}. Check the owner and the token."
            ) from error
        if isinstance(error, ValueError):
            raise InputError(f"The model's card can't be used: {' '.join(str(error).split())[:400]}") from error
        raise LmkilnError(f"Uploading to {repo} failed: {first_line(error)}\nRepeat the command to go on.") from error
