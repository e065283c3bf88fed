"""Writes decoders for llama.cpp, whose own converter knows a tokenizer only by a hash, and so rejects a new one."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.exports import gguf_tokenizer
from lmkiln.exports.probe import Probe, stock_log_probabilities
from lmkiln.models.builder import Model
from lmkiln.models.configs import Config, context_of, own_class_of, shape_of
from lmkiln.models.gguf_files import CARRIED_FILES, FILES_KEY, read_gguf
from lmkiln.models.kind import ModelKind
from lmkiln.util.errors import InputError, LmkilnError
from lmkiln.util.files import remove
from lmkiln.util.files.atomic import staging_path

WEIGHT_TYPES = ("f16", "q8_0", "q4_k_m", "q4_0", "f32")  # The first is the default.
_BY_LLAMA_CPP = ("q4_k_m", "q4_0")
_Q8_BLOCK = 32  # Q8_0 quantizes a row in blocks of this many weights.
_LLAMA_ROPE_TYPES = ("default", "llama3", "linear")
_ROPE_DIVISORS = "rope_freqs.weight"
_ACTIVATIONS = {
    "qwen3": ("silu",),
    "qwen2": ("silu",),
    "llama": ("silu",),
    "gpt2": ("gelu_new", "gelu_pytorch_tanh", "gelu"),
}


def why_unsupported(config: Config, tokenizer: TextTokenizer, model_kind: ModelKind) -> str | None:
    """Returns the reason why this format can't hold the model, or None if it can."""
    if not model_kind.generates or config.model_type not in _ACTIVATIONS or own_class_of(config):
        families = ", ".join(_ACTIVATIONS)
        return f"lmkiln writes it for decoders ({families}), and this is a {own_class_of(config) or config.model_type}"
    activation = config.activation_function if config.model_type == "gpt2" else config.hidden_act
    if activation not in _ACTIVATIONS[config.model_type]:
        return f"llama.cpp would ignore its {activation} activation"
    if _rope_type(config) not in (_LLAMA_ROPE_TYPES if config.model_type == "llama" else ("default",)):
        return f"its rotary positions have {_rope_type(config)} scaling"
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        return "llama.cpp would ignore its sliding window"
    if config.model_type == "qwen3" and config.attention_bias:
        return "llama.cpp would ignore its attention biases"
    if not gguf_tokenizer.is_supported(tokenizer):
        return (
            "llama.cpp would split text differently. It needs a BPE tokenizer that keeps case: byte-level, "
            "or SentencePiece's with byte fallback"
        )
    return None


def _rope_type(config: Config) -> str:
    return str((getattr(config, "rope_parameters", None) or {}).get("rope_type", "default"))


def _rope_divisors(model: Model) -> np.ndarray:
    """Returns the number to divide each plain frequency by, which is how llama.cpp takes scaled rotary positions."""
    scaled = model.model.rotary_emb.inv_freq.double().numpy()
    plain = model.config.rope_parameters["rope_theta"] ** -(np.arange(len(scaled)) / len(scaled))
    return np.asarray(plain / scaled, np.float32)


def write(model: Model, tokenizer: TextTokenizer, model_kind: ModelKind, weight_type: str, file: Path) -> None:
    """Writes the model and its tokenizer as one GGUF file. llama.cpp's own program does the rounding to 4 bits."""
    if weight_type not in _BY_LLAMA_CPP:
        _write(model, tokenizer, model_kind, weight_type, file)
        return
    unrounded = staging_path(file)
    try:
        _write(model, tokenizer, model_kind, "f16", unrounded)
        command = [quantizer_for(weight_type), str(unrounded.absolute()), str(file.absolute()), weight_type.upper()]
        ran = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    finally:
        remove(unrounded)
    if ran.returncode:
        raise LmkilnError("llama-quantize failed:\n" + "\n".join(ran.stderr.strip().splitlines()[-3:]))


def quantizer_for(weight_type: str) -> str:
    """Returns llama.cpp's program if this type needs it, and otherwise nothing."""
    if weight_type not in _BY_LLAMA_CPP:
        return ""
    if not (program := shutil.which("llama-quantize")):
        raise InputError(
            f"--quantize {weight_type} needs llama.cpp's llama-quantize on the PATH. Install llama.cpp, as with "
            "`brew install llama.cpp` or `conda install -c conda-forge llama.cpp`, or give --quantize q8_0."
        )
    return program


def _write(model: Model, tokenizer: TextTokenizer, model_kind: ModelKind, weight_type: str, file: Path) -> None:
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(file, config.model_type)
    writer.add_string("general.quantized_by", "lmkiln")
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if weight_type == "f32" else f"MOSTLY_{weight_type.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, config, model_kind)
    gguf_tokenizer.add_tokenizer(writer, tokenizer, config.vocab_size)
    writer.add_string(FILES_KEY, json.dumps(_carried_files(model, tokenizer)))
    if _rope_type(config) != "default":
        writer.add_tensor(_ROPE_DIVISORS, _rope_divisors(model))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], shape_of(config, model_kind).layers)
    for name, parameter in model.named_parameters():
        array = _in_llama_cpp_layout(name, parameter.detach(), config).contiguous().numpy()
        data_type = gguf.GGMLQuantizationType[_stored_type(name, array, weight_type).upper()]
        gguf_name = str(names.get_name(name, (".weight", ".bias")))
        writer.add_tensor(gguf_name, gguf.quantize(array, data_type), raw_dtype=data_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _carried_files(model: Model, tokenizer: TextTokenizer) -> dict[str, str]:
    files = (tokenizer.folder / name for name in CARRIED_FILES)
    texts = {file.name: file.read_text(encoding="utf-8") for file in files if file.exists()}
    settings = {"config.json": model.config, "generation_config.json": model.generation_config}
    return texts | {name: each.to_json_string() for name, each in settings.items()}


def _add_shape(writer: Any, config: Config, model_kind: ModelKind) -> None:
    shape = shape_of(config, model_kind)
    writer.add_context_length(context_of(config))
    writer.add_embedding_length(shape.width)
    writer.add_block_count(shape.layers)
    writer.add_feed_forward_length(getattr(config, "n_inner", None) or shape.mlp)
    writer.add_head_count(shape.heads)
    writer.add_vocab_size(config.vocab_size)
    if config.model_type == "gpt2":
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    head_size = getattr(config, "head_dim", None) or shape.width // shape.heads
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _stored_type(name: str, array: np.ndarray, weight_type: str) -> str:
    """Returns the type for one tensor. Vectors and GPT-2's position table stay in f32."""
    if array.ndim == 1 or "wpe" in name:
        return "f32"
    if weight_type == "q8_0" and array.shape[1] % _Q8_BLOCK:
        return "f16"
    return weight_type


def is_ours(file: Path) -> bool:
    """Tells whether lmkiln wrote this GGUF file, from the keys that come first in it."""
    with file.open("rb") as opened:
        return b"lmkiln" in opened.read(256)


def _in_llama_cpp_layout(name: str, weight: torch.Tensor, config: Config) -> torch.Tensor:
    if config.model_type == "gpt2" and weight.ndim == 2 and ".c_" in name:  # Its Conv1D layers are stored transposed.
        return weight.T
    if config.model_type == "llama" and ("q_proj" in name or "k_proj" in name):  # It rotates neighbours, not halves.
        return torch.unflatten(weight, 0, (-1, 2, config.head_dim // 2)).transpose(1, 2).reshape(weight.shape)
    return weight


def log_probabilities(file: Path, probe: Probe) -> np.ndarray:
    """Scores the probe's rows through transformers' GGUF reader, which knows the model only from the file."""
    import gguf

    # It takes these sizes to be the family's usual ones, unless it is told.
    names = {
        "qwen3.attention.key_length": "head_dim",
        "gpt2.feed_forward_length": "n_inner",
        "gpt2.context_length": "n_positions",
    }
    reader = gguf.GGUFReader(file)
    sizes = {names[key]: field.contents() for key, field in reader.fields.items() if key in names}
    model = read_gguf(file, **sizes)
    for tensor in reader.tensors:
        if tensor.name == _ROPE_DIVISORS:  # It skips them.
            model.model.rotary_emb.inv_freq /= torch.tensor(tensor.data)
    return stock_log_probabilities(model.eval(), probe.rows, None, probe.end_id)
