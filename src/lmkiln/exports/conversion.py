"""Convert into a staging place, check the result, and only then publish it."""

from pathlib import Path
from typing import Any

from lmkiln.config.commands import ExportOptions
from lmkiln.exports import to_ctranslate2, to_gguf
from lmkiln.exports.probe import Probe
from lmkiln.models.builder import quiet_transformers
from lmkiln.tasks.trained_model import kind_at, load
from lmkiln.util.errors import InputError, LmkilnError
from lmkiln.util.events import Reporter
from lmkiln.util.files import folder_size, output_file, published, set_aside

_FORMATS = {"gguf": to_gguf, "ctranslate2": to_ctranslate2}
# The largest mean difference in a token's log probability, as a share of how much those vary.
_TOLERANCE = {"f32": 0.002, "f16": 0.01, "q8_0": 0.06, "int8": 0.15}


def export(place: str, out: Path, options: ExportOptions, reporter: Reporter) -> dict[str, Any]:
    assert options.to
    writer, model_kind = _FORMATS[options.to], kind_at(place)
    kind = options.quantize or writer.WEIGHT_TYPES[0]
    if kind not in writer.WEIGHT_TYPES:
        raise InputError(f"--to {options.to} has no --quantize {kind}. It has: {', '.join(writer.WEIGHT_TYPES)}.")
    model, tokenizer = load(place, model_kind, "cpu", reporter)
    if obstacle := writer.obstacle(model.config, tokenizer, model_kind):
        others = [
            f"--to {name}" for name, each in _FORMATS.items() if not each.obstacle(model.config, tokenizer, model_kind)
        ]
        advice = (
            f"It can go {' or '.join(others)}." if others else "No other format can: use its folder with transformers."
        )
        raise InputError(f"{options.to} can't hold this model: {obstacle}.\n{advice}")
    probe = Probe.of(model, tokenizer, model_kind)
    out.parent.mkdir(parents=True, exist_ok=True)
    # An export of format version 1 has no record of its files. Its large one is not edited by hand.
    target = output_file(out) if options.to == "gguf" else published(out, reporter.notice, unrecorded=["model.bin"])
    with quiet_transformers(), target as staging:
        reporter.phase("converting")
        writer.write(model.name_or_path, model, tokenizer, model_kind, kind, staging)
        reporter.phase("checking the export")
        error = probe.error_of(writer.log_probabilities(staging, probe))
        if not error <= _TOLERANCE[kind]:
            advice = "Try --quantize f32." if kind != "f32" else "One of the model's settings has no equivalent there."
            raise LmkilnError(
                f"The {options.to} export gives other probabilities than the model (off by {error:.1%}, where "
                f"{_TOLERANCE[kind]:.1%} is allowed), so it was not written.\n{advice}"
            )
        if out.is_file() and not to_gguf.is_ours(out):
            reporter.notice(f"{out} doesn't show that lmkiln wrote it, so it is kept as {set_aside(out.resolve())}.")
    size = folder_size(out) if out.is_dir() else out.stat().st_size
    return {"out": str(out), "format": options.to, "quantize": kind, "bytes": size, "error": error}
