"""Runs a folder that `export --to onnx` wrote, behind as much of a transformers model as the tasks use."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.utils.generic import ModelOutput

from lmkiln.hub.names import explain_loading
from lmkiln.models.configs import Config
from lmkiln.util import machine
from lmkiln.util.errors import import_extra

ONNX_FILE = "model.onnx"


def is_onnx_export(folder: str | Path) -> bool:
    """A published model may have an ONNX file beside its own weights."""
    folder = Path(folder)
    return (folder / ONNX_FILE).is_file() and not any([*folder.glob("*.safetensors"), *folder.glob("*.bin")])


class OnnxModel(nn.Module):
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, folder: Path, config: Config) -> None:
        super().__init__()
        runtime = import_extra("onnxruntime", "onnx", "An ONNX export")
        self.config = config
        settings = runtime.SessionOptions()
        settings.intra_op_num_threads = machine.thread_count()
        settings.log_severity_level = 3  # Errors alone.
        with explain_loading(str(folder), "model"):
            self._session = runtime.InferenceSession(str(folder / ONNX_FILE), settings, ["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._outputs = [each.name for each in self._session.get_outputs()]

    def forward(self, input_ids: Tensor, **others: Any) -> ModelOutput:
        given = {"attention_mask": torch.ones_like(input_ids), "token_type_ids": torch.zeros_like(input_ids)}
        given |= {"input_ids": input_ids, **others}
        arrays = self._session.run(None, {name: np.asarray(given[name], np.int64) for name in self._inputs})
        return ModelOutput(zip(self._outputs, map(torch.from_numpy, arrays), strict=True))
