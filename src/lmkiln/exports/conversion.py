"""Converts a model into a staging place, checks the result, and only then publishes it."""

from pathlib import Path
from typing import Any

from lmkiln.config.commands import ExportOptions
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.exports import to_ctranslate2, to_gguf
from lmkiln.exports.probe import Probe
from lmkiln.models.builder import quiet_transformers
from lmkiln.models.configs import Config
from lmkiln.models.kind import ModelKind
from lmkiln.tasks.trained_model import kind_at, load
from lmkiln.util.errors import InputError, LmkilnError
from lmkiln.util.events import Reporter
from lmkiln.util.files import folder_size, output_file, published, set_aside

_FORMATS = {"gguf": to_gguf, "ctranslate2": to_ctranslate2}
# The largest mean difference in a token's log probability, as a share of how much those vary.
# These are estimates, which grow with each type's rounding error.
_TOLERANCE = {"f32": 0.002, "f16": 0.01, "q8_0": 0.06, "int8": 0.15}


def export(place: str, out: Path, options: ExportOptions, reporter: Reporter) -> dict[str, Any]:
    """Writes the model at `place` to `out`, and returns the size and the measured error of the export."""
    assert options.to
    writer = _FORMATS[options.to]
    model_kind = kind_at(place)
    weight_type = options.quantize or writer.WEIGHT_TYPES[0]
    if weight_type not in writer.WEIGHT_TYPES:
        raise InputError(
            f"--to {options.to} has no --quantize {weight_type}. It has: {', '.join(writer.WEIGHT_TYPES)}."
        )
    model, tokenizer = load(place, model_kind, "cpu", reporter, may_narrow=False)
    _refuse_unsupported(options.to, model.config, tokenizer, model_kind)
    probe = Probe.of(model, tokenizer, model_kind)
    out.parent.mkdir(parents=True, exist_ok=True)
    # An export of format version 1 has no record of its files. Its large one is not edited by hand.
    target = output_file(out) if options.to == "gguf" else published(out, reporter.notice, unrecorded=["model.bin"])
    with quiet_transformers(), target as staging:
        reporter.phase("converting")
        writer.write(model, tokenizer, model_kind, weight_type, staging)
        reporter.phase("checking the export")
        error = probe.error_of(writer.log_probabilities(staging, probe))
        if not error <= _TOLERANCE[weight_type]:  # NaN fails too.
            advice = (
                "Try --quantize f32."
                if weight_type != "f32"
                else "One of the model's settings has no equivalent there."
            )
            raise LmkilnError(
                f"The {options.to} export gives other probabilities than the model (off by {error:.1%}, where "
                f"{_TOLERANCE[weight_type]:.1%} is allowed), so it was not written.\n{advice}"
            )
        if out.is_file() and not to_gguf.is_ours(out):
            reporter.notice(f"{out} doesn't show that lmkiln wrote it, so it is kept as {set_aside(out.resolve())}.")
    size = folder_size(out) if out.is_dir() else out.stat().st_size
    return {"out": str(out), "format": options.to, "quantize": weight_type, "bytes": size, "error": error}


def _refuse_unsupported(format: str, config: Config, tokenizer: TextTokenizer, model_kind: ModelKind) -> None:
    reason = _FORMATS[format].why_unsupported(config, tokenizer, model_kind)
    if not reason:
        return
    others = [
        f"--to {name}" for name, each in _FORMATS.items() if not each.why_unsupported(config, tokenizer, model_kind)
    ]
    advice = "No other format can: use its folder with transformers."
    if others:
        advice = f"It can go {' or '.join(others)}."
    raise InputError(f"{format} can't hold this model: {reason}.\n{advice}")
