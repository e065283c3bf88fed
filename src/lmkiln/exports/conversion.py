"""Converts a model into a staging place, checks the result, and only then publishes it."""

from pathlib import Path
from typing import Any

from lmkiln.config.commands import ExportOptions
from lmkiln.data.tokenizers.chat_template import FIRST_TEMPLATE, template_of
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.exports import to_ctranslate2, to_gguf, to_onnx
from lmkiln.exports.modelfile import write_modelfile
from lmkiln.exports.probe import Probe
from lmkiln.models.builder import quiet_transformers
from lmkiln.models.configs import Config, context_of
from lmkiln.models.kind import ModelKind
from lmkiln.models.onnx_model import is_onnx_export
from lmkiln.tasks import spec_of_kind
from lmkiln.tasks.trained_model import Loaded, kind_at, load
from lmkiln.util.errors import InputError, LmkilnError
from lmkiln.util.events import Reporter
from lmkiln.util.files import folder_size, output_file, published, set_aside

_FORMATS = {"gguf": to_gguf, "ctranslate2": to_ctranslate2, "onnx": to_onnx}
# The largest mean difference in a token's log probability, or in a logit or a vector's number,
# as a share of how much those vary.
# These are estimates, which grow with each type's rounding error.
_TOLERANCE = {"f32": 0.002, "f16": 0.01, "q8_0": 0.06, "int8": 0.15, "q4_k_m": 0.3, "q4_0": 0.3}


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
    if is_onnx_export(place):
        raise InputError(f"{place} is an export. Give the model that it was made from.")
    to_gguf.quantizer_for(weight_type)
    model, tokenizer = loaded = load(place, model_kind, "cpu", reporter, may_narrow=False)
    _refuse_unsupported(options.to, model.config, tokenizer, model_kind)
    out.parent.mkdir(parents=True, exist_ok=True)
    # An export of format version 1 has no record of its files. Its large one is not edited by hand.
    target = output_file(out) if options.to == "gguf" else published(out, reporter.notice, unrecorded=["model.bin"])
    with quiet_transformers(), target as staging:
        reporter.phase("converting")
        if options.to == "onnx":
            error = _write_graph(place, loaded, model_kind, weight_type, staging, reporter)
        else:
            probe = Probe.of(model, tokenizer, model_kind)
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
    result = {"out": str(out), "format": options.to, "quantize": weight_type, "bytes": size, "error": error}
    if options.to == "gguf":
        chats = getattr(model.config, "lmkiln_chats", True)
        result["modelfile"] = str(write_modelfile(out, tokenizer, context_of(model.config), chats, reporter))
        if FIRST_TEMPLATE in (template_of(tokenizer.folder) or ""):
            reporter.notice("Run it with --jinja. Otherwise llama.cpp takes this model's chat template for Phi-3's.")
    return result


def _write_graph(
    place: str, loaded: Loaded, model_kind: ModelKind, weight_type: str, folder: Path, reporter: Reporter
) -> float:
    """Writes an ONNX export, and returns its error."""
    spec = spec_of_kind(model_kind)
    assert spec
    graph = to_onnx.Graph(loaded.model, model_kind, spec.commands_for(place, reporter).exported_head(loaded.model))
    to_onnx.write(graph, loaded.tokenizer, weight_type, folder)
    reporter.phase("checking the export")
    return to_onnx.error_of(folder, graph, loaded.tokenizer)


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
