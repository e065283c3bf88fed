"""Writes classifiers, taggers and embedding models for ONNX Runtime, in the layout that Optimum uses."""

import io
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lmkiln.data.batching.batch import padded
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.exports.probe import PROBE_TEXT, relative_error
from lmkiln.models.builder import Model
from lmkiln.models.configs import Config, context_of, own_class_of
from lmkiln.models.kind import ModelKind
from lmkiln.models.onnx_model import ONNX_FILE, OnnxModel
from lmkiln.tasks.commands import ExportedHead
from lmkiln.util.errors import InputError, first_line

WEIGHT_TYPES = ("f32", "int8")  # The first is the default.
_OPSET = 18
_MOST_BYTES_IN_A_FILE = 1_500_000_000  # An ONNX file holds under 2 GB. Larger weights go in a file beside it.
_LONG_ROW_REPEATS = 12


def why_unsupported(config: Config, tokenizer: TextTokenizer, model_kind: ModelKind) -> str | None:
    """Returns the reason why this format can't hold the model, or None if it can."""
    if not model_kind.onnx_output or own_class_of(config):
        return "lmkiln writes it for stock classifiers, taggers and embedding models"
    return None


class Graph(nn.Module):
    """The model and its head as a function of plain tensors, which is what is exported."""

    def __init__(self, model: Model, model_kind: ModelKind, head: ExportedHead) -> None:
        super().__init__()
        self.model = model
        self.head = head
        self.inputs = ["input_ids", "attention_mask"]
        if (getattr(model.config, "type_vocab_size", None) or 0) > 1:
            self.inputs.append("token_type_ids")
        self.outputs = [str(model_kind.onnx_output), *head.outputs]
        model.config.use_cache = False
        self.eval()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        output = self.model(**dict(zip(self.inputs, tensors, strict=True)))[self.outputs[0]]
        return output, *self.head(output, tensors[1])

    def batch(self, texts: list[str], tokenizer: TextTokenizer) -> tuple[Tensor, ...]:
        """Returns the inputs for these texts. Where there are token types, each is read as a pair."""
        has_types = "token_type_ids" in self.inputs
        template = tokenizer.pair if has_types else tokenizer.single
        context = context_of(self.model.config)
        rows = [template.fill(ids, ids[:3] if has_types else [], context) for ids in tokenizer.ids(texts)]
        ids = padded([ids for ids, _ in rows], tokenizer.pad_id)
        mask = padded([[1] * len(ids) for ids, _ in rows], 0)
        types = padded([types for _, types in rows], 0)
        return tuple(map(torch.from_numpy, (ids, mask, types)))[: len(self.inputs)]


def write(graph: Graph, tokenizer: TextTokenizer, weight_type: str, folder: Path) -> None:
    """Fills the folder with the graph, the model's config and its tokenizer."""
    model = graph.model
    is_large = sum(each.nbytes for each in model.parameters()) > _MOST_BYTES_IN_A_FILE
    example = graph.batch(["a b c d", "a"], tokenizer)
    sizes = tuple({0: "batch", 1: "sequence"} for _ in example)
    with _quiet_exporter(), tempfile.TemporaryDirectory(dir=folder) as scratch:
        plain = Path(scratch if weight_type == "int8" else folder) / ONNX_FILE
        try:
            torch.onnx.export(
                graph,
                example,
                plain,
                input_names=graph.inputs,
                output_names=graph.outputs,
                dynamic_shapes=(sizes,),
                opset_version=_OPSET,
                external_data=is_large,
                dynamo=True,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = first_line(error.__cause__ or error)
            raise InputError(f"torch can't convert this {model.config.model_type} model to ONNX: {cause}") from error
        if weight_type == "int8":
            _quantize(plain, folder / ONNX_FILE, is_large)
    model.config.save_pretrained(folder)
    tokenizer.copy_to(folder)
    graph.head.add_files(folder)


def _quantize(source: Path, target: Path, is_large: bool) -> None:
    """Weights use half of int8's range, because x86 CPUs without VNNI add pairs of products in 16 bits."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    graph = onnx.load(source)
    del graph.graph.value_info[:]  # The quantizer transposes some weights, and then trips over their old shapes.
    quantize_dynamic(graph, target, per_channel=True, reduce_range=True, use_external_data_format=is_large)


@torch.no_grad()
def error_of(folder: Path, graph: Graph, tokenizer: TextTokenizer) -> float:
    """Runs the export in ONNX Runtime, on batches of other shapes than it was traced with, and returns its error."""
    exported = OnnxModel(folder, graph.model.config)
    words = PROBE_TEXT.split()
    batches = [[" ".join(words[start:]) for start in range(0, len(words), 2)], [PROBE_TEXT * _LONG_ROW_REPEATS]]
    found: list[list[Any]] = [[] for _ in graph.outputs]
    expected: list[list[Any]] = [[] for _ in graph.outputs]
    for texts in batches:
        tensors = graph.batch(texts, tokenizer)
        outputs = exported(**dict(zip(graph.inputs, tensors, strict=True)))
        for number, (ours, theirs) in enumerate(zip(graph(*tensors), outputs.values(), strict=True)):
            real = tensors[1].bool() if ours.ndim == 3 else slice(None)  # What a model gives for padding means nothing.
            expected[number].append(ours[real])
            found[number].append(theirs[real])
    pairs = zip(found, expected, strict=True)
    return max(relative_error(torch.cat(theirs).numpy(), torch.cat(ours).numpy()) for theirs, ours in pairs)


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter and the quantizer print, warn and log about their own workings."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
