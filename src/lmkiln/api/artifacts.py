"""The functions that make a file: an export from a model, a report from runs, and pairs from text."""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from lmkiln.api.arguments import Data, Location, files_of_corpus, open_output, resolve_model
from lmkiln.api.display import display
from lmkiln.api.given_data import GivenData
from lmkiln.config.commands import ExportOptions, MineOptions, ReportOptions
from lmkiln.config.loader import build
from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.corpus import Corpus
from lmkiln.hub.names import ADAPTER_SETTINGS, locate
from lmkiln.runs.comparison import compare
from lmkiln.runs.folder import RunFolder
from lmkiln.runs.report.page import keep_anothers_file, write_report
from lmkiln.util.errors import InputError, require_extra
from lmkiln.util.events import Reporter
from lmkiln.util.files import check_output, finish_publishing, read_json
from lmkiln.util.files.provenance import is_staged, record_of

_MODULES_FOR_EXPORT = {
    "gguf": ("gguf", "accelerate"),
    "ctranslate2": ("ctranslate2",),
    "onnx": ("onnxruntime", "onnxscript"),
}


def export(model: Location, **options: Any) -> dict[str, Any]:
    """Writes a model `to` another runtime's format, at `out`, once the result has been checked against it."""
    settings = build(ExportOptions, options)
    if not (settings.to and settings.out):
        raise InputError("Give the format and the place: lmkiln export MODEL --to gguf --out model.gguf")
    if settings.to == "hub":
        return _upload(model, settings)
    if misplaced := settings.model_fields_set & {"public", "license", "language"}:
        raise InputError(f"--{min(misplaced)} is for --to hub. Leave it out.")
    for module in _MODULES_FOR_EXPORT[settings.to]:
        require_extra(module, settings.to, f"--to {settings.to}")
    place = resolve_model(model, tokenizer=settings.tokenizer)
    out = Path(settings.out).expanduser()
    check_output(out)
    finish_publishing(out)
    if out.exists() and not _is_export(out, settings.to):
        raise InputError(f"{out} exists, and is not an earlier {settings.to} export. Give another --out.")
    from lmkiln.exports import conversion

    with display() as sink:
        return conversion.export(place, out, settings, Reporter(sink))


def _upload(model: Location, settings: ExportOptions) -> dict[str, Any]:
    from lmkiln.exports import to_hub

    if settings.quantize or settings.tokenizer:
        raise InputError("--to hub uploads the model as it is. Leave out --quantize and --tokenizer.")
    to_hub.check_request(settings)
    folder = Path(locate(os.fspath(model), "model"))
    if not any((folder / name).is_file() for name in ("config.json", ADAPTER_SETTINGS)):
        raise InputError(f"{model} is not the folder of a model or a run on this machine. Give one of those.")
    with display() as sink:
        return to_hub.upload(folder, settings, Reporter(sink))


def _is_export(path: Path, format: str) -> bool:
    """Tells whether the path holds an earlier export in this format, or nothing yet, so that it may be replaced."""
    if format == "gguf" and path.is_file():
        with path.open("rb") as file:
            return file.read(4) in (b"GGUF", b"")
    if format == "gguf" or not path.is_dir():
        return False
    if format == "onnx":
        return "model.onnx" in (record_of(path) or ()) or all(map(is_staged, path.iterdir()))
    with suppress(OSError, ValueError, TypeError):
        return {"role", "stops", "vocab_size"} <= set(read_json(path / "lmkiln.json"))
    return all(map(is_staged, path.iterdir()))


def report(*runs: Location | Iterable[Location], **options: Any) -> dict[str, Any]:
    """Writes the page of a live or finished run, or one that compares several. A folder of runs stands for them all.

    Returns the `runs` with their scores and the settings that differ, and the `best` of them.
    """
    settings = build(ReportOptions, options)
    names = [name for each in runs for name in ([each] if isinstance(each, str | os.PathLike) else each)]
    folders = [RunFolder.existing(inner) for name in names for inner in _runs_in(os.fspath(name))]
    if not folders:
        raise InputError("Name one run folder, or several to compare.")
    compared = compare(folders, settings.by)
    out = Path(settings.out or (folders[0].report if len(folders) == 1 else "report.html")).expanduser()
    if not settings.out:
        with display(live=False) as sink:
            keep_anothers_file(out, Reporter(sink))
    write_report(folders, out, settings.by)
    return {"out": str(out), **compared}


def _runs_in(name: str) -> Sequence[str | Path]:
    folder = Path(name).expanduser()
    inner = [] if RunFolder(folder).started else sorted(file.parent for file in folder.glob("*/run.toml"))
    return inner or [name]


def mine(*sources: Data, **options: Any) -> dict[str, Any]:
    """Finds paraphrase pairs in plain text, and writes them to `out` for `train simplify`."""
    settings = build(MineOptions, options)
    for module in ("faiss", "rapidfuzz", "sentence_transformers", "sentencex"):
        require_extra(module, "mine", "lmkiln mine")
    if settings.min_length > settings.max_length:
        raise InputError(f"--min-length {settings.min_length} is above --max-length {settings.max_length}.")
    with GivenData() as given, display() as sink:
        reporter = Reporter(sink)
        corpus = Corpus.find(given.sources(sources, required=True), settings.data, reporter)
        if corpus.holds_tokens:
            raise InputError(f"{corpus.about} holds token ids. Mining needs text.")
        if Path(settings.out).is_dir():
            raise InputError(f"--out {settings.out} is a folder. Name a new file of pairs.")
        excluded = Corpus.find(settings.exclude, ReadOptions(), reporter) if settings.exclude else None
        from lmkiln.mining import pairs

        with ExitStack() as stack:
            output = open_output(settings.out, stack, [*files_of_corpus(corpus), *files_of_corpus(excluded)])
            assert output
            return pairs.mine(corpus, excluded, settings, output) | {"language": settings.language}
