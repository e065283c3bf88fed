"""The functions that make a file: an export from a model, a report from runs, and pairs from text."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from lmkiln.api.arguments import Location, Sources, files_of_corpus, locations, open_output, resolve_model
from lmkiln.api.display import display
from lmkiln.config.commands import ExportOptions, MineOptions, ReportOptions
from lmkiln.config.loader import build
from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.corpus import Corpus
from lmkiln.runs.folder import RunFolder
from lmkiln.runs.report.page import write_report
from lmkiln.util.errors import InputError, require_extra
from lmkiln.util.events import Reporter
from lmkiln.util.files import check_output, finish_publishing, read_json, set_aside
from lmkiln.util.files.provenance import is_staged

_MODULES_FOR_EXPORT = {"gguf": ("gguf", "accelerate"), "ctranslate2": ("ctranslate2",)}


def export(model: Location, **options: Any) -> dict[str, Any]:
    """Writes a model `to` another runtime's format, at `out`, once the result has been checked against it."""
    settings = build(ExportOptions, options)
    if not (settings.to and settings.out):
        raise InputError("Give the format and the place: lmkiln export MODEL --to gguf --out model.gguf")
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


def _is_export(path: Path, format: str) -> bool:
    """Tells whether the path holds an earlier export in this format, or nothing yet, so that it may be replaced."""
    if format == "gguf" and path.is_file():
        with path.open("rb") as file:
            return file.read(4) in (b"GGUF", b"")
    if format == "gguf" or not path.is_dir():
        return False
    with suppress(OSError, ValueError, TypeError):
        return {"role", "stops", "vocab_size"} <= set(read_json(path / "lmkiln.json"))
    return all(map(is_staged, path.iterdir()))


def report(*runs: Sources, **options: Any) -> dict[str, Any]:
    """Writes the page of a live or finished run, or one that compares several."""
    folders = [RunFolder.existing(name) for name in locations(runs)]
    if not folders:
        raise InputError("Name one run folder, or several to compare.")
    named = build(ReportOptions, options).out
    default = folders[0].report if len(folders) == 1 else "report.html"
    out = Path(named or default).expanduser()
    if not named and out.is_file() and b" - lmkiln</title>" not in out.read_bytes():
        with display(live=False) as sink:
            Reporter(sink).notice(f"{out} is not a report of lmkiln's, so it is kept as {set_aside(out)}.")
    write_report(folders, out)
    return {"out": str(out)}


def mine(*sources: Sources, **options: Any) -> dict[str, Any]:
    """Finds paraphrase pairs in plain text, and writes them to `out` for `train simplify`."""
    settings = build(MineOptions, options)
    for module in ("faiss", "rapidfuzz", "sentence_transformers", "sentencex"):
        require_extra(module, "mine", "lmkiln mine")
    if settings.min_length > settings.max_length:
        raise InputError(f"--min-length {settings.min_length} is above --max-length {settings.max_length}.")
    with display() as sink:
        reporter = Reporter(sink)
        corpus = Corpus.find(locations(sources, required=True), settings.data, reporter)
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
