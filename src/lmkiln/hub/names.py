"""Finds the model or tokenizer that a user named: a run folder, a model folder or a Hub name."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lmkiln.util.errors import InputError, did_you_mean, first_line
from lmkiln.util.files import finish_publishing

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w.+-]*(/\w[\w.+-]*)*)?")  # OWNER/NAME@REVISION
ADAPTER_FOLDER = "adapter"  # Inside a run's model folder.
ADAPTER_SETTINGS = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"


def locate(name: str, what: str) -> str:
    """Returns a local path, or a Hub name for `snapshots` to fetch. What can only be a wrong path is an error."""
    path = Path(name).expanduser()
    for folder in (path, path / "model"):
        with suppress(OSError):  # In a read-only folder, the files stay as the kill left them.
            finish_publishing(folder)
    model = path / "model" if (path / "run.toml").exists() else path
    if not (model / "config.json").exists() and (model / ADAPTER_FOLDER / ADAPTER_SETTINGS).exists():
        return str(model / ADAPTER_FOLDER)  # It was not merged.
    if (path / "run.toml").exists():
        if not (path / "model" / "config.json").exists():
            raise InputError(
                f"The run in {name} has not saved a model yet. To finish it: lmkiln resume {name}\n"
                "If it ended as diverged, train again at a lower rate."
            )
        return str(path / "model")
    if path.exists():
        return str(path)
    in_local_folder = len(path.parts) > 1 and path.parent.is_dir()
    hint = did_you_mean(name, map(str, path.parent.iterdir())) if path.parent.is_dir() else ""
    if not HUB_NAME.fullmatch(name) or (in_local_folder and (hint or path.parts[0] == "runs")):
        raise InputError(f"There is no {what} at {name}.{hint}")
    return name


@contextmanager
def explain_loading(place: str, what: str) -> Iterator[None]:
    """Turns the libraries' many ways of failing to load into a cause and a fix."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # tokenizers and safetensors raise plain Exception.
        cause = first_line(error) or type(error).__name__
        if "trust_remote_code" in str(error):
            fix = "It needs its own code to run, which lmkiln never does. Choose a stock architecture."
        elif "sentencepiece" in str(error).lower():
            fix = 'It needs SentencePiece. Install it with: pip install "lmkiln[marian]"'
        else:
            fix = "Give a run folder, or a model that transformers saved."
        raise InputError(f"Can't load the {what} {place}: {cause}\n{fix}") from error
