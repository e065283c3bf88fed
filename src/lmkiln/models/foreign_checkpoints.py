"""llm.c's model files, nanoGPT's ckpt.pt and lmkiln's GGUF exports, turned once into a stock folder in the cache."""

import math
import pickle
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from lmkiln.data.cache.entries import cached
from lmkiln.data.cache.manifest import Manifest
from lmkiln.data.tokenizers.factory import named_tokenizer
from lmkiln.hub.names import locate
from lmkiln.models.adapter_folders import with_its_base
from lmkiln.models.gguf_files import GGUF_MAGIC, write_stock_folder
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter
from lmkiln.util.files import checksum, staged, write_json

Weights = dict[str, np.ndarray]  # By the names that both use, with linear layers as (out, in).
_LLMC_MAGIC = 20240326
_LLMC_HEADER_BYTES = 1024
_TORCH_MAGICS = (b"PK\x03\x04", b"\x80\x02")  # torch.save writes a zip file, and used to write a bare pickle.
_GPT2_TOKENS = 50257
_PADDED_GPT2_TOKENS = 50304  # nanoGPT rounds the vocabulary up to a multiple of 64.


def imported(name: str, tokenizer_name: str | None, reporter: Reporter) -> str:
    """Returns a folder for the model at `name`. That is `name` itself, unless it is a file or an adapter."""
    file = Path(name).expanduser()
    if not file.is_file():
        return with_its_base(locate(name, "model"), reporter) or name
    with file.open("rb") as opened:
        header = np.frombuffer(opened.read(_LLMC_HEADER_BYTES).ljust(_LLMC_HEADER_BYTES), "<i4")
    if header.tobytes().startswith(GGUF_MAGIC):
        return _imported_export(file, reporter)
    is_llmc = header[0] == _LLMC_MAGIC
    if not is_llmc and not header.tobytes().startswith(_TORCH_MAGICS):
        raise InputError(
            f"{name} is a file, but neither an llm.c GPT-2 model nor a nanoGPT ckpt.pt. "
            "Give one of those, a run folder, or a folder that transformers saved."
        )

    def make(folder: Path) -> Manifest:
        reporter.phase("converting the model", opaque=True)
        weights, settings = _read_llmc(file, header) if is_llmc else _read_nanogpt(file)
        size = len(weights["wte.weight"])
        if not tokenizer_name and not _GPT2_TOKENS <= size <= _PADDED_GPT2_TOKENS:
            raise InputError(f"{name} has {size:,} tokens, so its tokenizer is not GPT-2's. Name it with --tokenizer.")
        tokenizer = named_tokenizer(tokenizer_name or "openai-community/gpt2", reporter)
        tokenizer.copy_to(folder)
        ids = {"vocab_size": size, "bos_token_id": tokenizer.start_id, "eos_token_id": tokenizer.end_id}
        _write(folder, weights, settings | ids)
        return {}

    reporter.phase("reading the model", opaque=True)
    tokenizer = tokenizer_name and named_tokenizer(tokenizer_name, reporter).name
    return str(cached("model", [checksum(file), tokenizer], file.name, make, reporter)[0])


def _imported_export(file: Path, reporter: Reporter) -> str:
    def make(folder: Path) -> Manifest:
        reporter.phase("converting the model", opaque=True)
        write_stock_folder(file, folder)
        return {}

    return str(cached("model", [checksum(file)], file.name, make, reporter)[0])


def _shapes(context: int, vocabulary: int, layers: int, width: int) -> list[tuple[str, tuple[int, ...]]]:
    """Returns each tensor's name and shape in the order of an llm.c file, which stacks each over all the layers."""
    outputs = {"ln_1": (width,), "attn.c_attn": (3 * width, width), "attn.c_proj": (width, width)}
    outputs |= {"ln_2": (width,), "mlp.c_fc": (4 * width, width), "mlp.c_proj": (width, 4 * width)}
    inner = [
        (f"h.{layer}.{name}.{kind}", shape if kind == "weight" else shape[:1])
        for name, shape in outputs.items()
        for kind in ("weight", "bias")
        for layer in range(layers)
    ]
    tables = [("wte.weight", (vocabulary, width)), ("wpe.weight", (context, width))]
    return [*tables, *inner, ("ln_f.weight", (width,)), ("ln_f.bias", (width,))]


def _read_llmc(file: Path, header: np.ndarray) -> tuple[Weights, dict[str, Any]]:
    """Returns the file's weights, and the fields of GPT-2's config that their shapes don't tell."""
    version, context, vocabulary, layers, heads, width, padded = header[1:8].tolist()
    if version not in (3, 5):
        raise InputError(f"{file} is an llm.c file of version {version}. lmkiln reads 3 (fp32) and 5 (bf16).")
    if not (
        min(context, vocabulary, layers, heads, width) > 0
        and layers < 10_000
        and padded >= vocabulary
        and width % heads == 0
    ):
        raise InputError(f"The header of {file} is damaged. Copy or export the file again.")
    shapes = _shapes(context, padded, layers, width)
    dtype = np.dtype("<f4" if version == 3 else "<u2")
    expected = _LLMC_HEADER_BYTES + dtype.itemsize * sum(math.prod(shape) for _, shape in shapes)
    if file.stat().st_size != expected:
        raise InputError(f"{file} has {file.stat().st_size:,} bytes, but its header needs {expected:,}. Copy it again.")
    with file.open("rb") as opened:
        opened.seek(_LLMC_HEADER_BYTES)
        weights = {name: np.fromfile(opened, dtype, math.prod(shape)).reshape(shape) for name, shape in shapes}
    if version == 5:  # A bf16 number is the upper half of an fp32 one.
        weights = {name: (bits.astype("<u4") << 16).view("<f4") for name, bits in weights.items()}
    weights["wte.weight"] = weights["wte.weight"][:vocabulary]
    return weights, {"n_layer": layers, "n_head": heads, "activation_function": "gelu_new"}


def _read_nanogpt(file: Path) -> tuple[Weights, dict[str, Any]]:
    """Returns the file's weights, and the fields of GPT-2's config that their shapes don't tell."""
    import torch

    try:
        content = torch.load(file, "cpu", weights_only=True)
        given = content["model"]
        shape = content["model_args"]
        given = {name.removeprefix("_orig_mod.").removeprefix("transformer."): x for name, x in given.items()}
        weights = {}
        for name, size in _shapes(*(shape[key] for key in ("block_size", "vocab_size", "n_layer", "n_embd"))):
            is_absent = name.endswith(".bias") and name not in given
            weights[name] = np.zeros(size, np.float32) if is_absent else given[name].detach().float().numpy()
            if weights[name].shape != size:
                raise ValueError(f"{name} has the shape {weights[name].shape}, where {size} is expected")
        return weights, {"n_layer": shape["n_layer"], "n_head": shape["n_head"], "activation_function": "gelu"}
    except pickle.UnpicklingError:
        raise InputError(
            f"{file} holds more than tensors and plain values, so loading it could run code. lmkiln won't.\n"
            'If you trust it, save only its "model" and "model_args" to a new file.'
        ) from None
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, RuntimeError, EOFError, OSError) as error:
        if isinstance(error, KeyError):
            cause = f"it has no {error}"
        else:
            cause = str(error).splitlines()[0] if str(error) else "it is cut short"
        raise InputError(f"{file} is not a whole nanoGPT checkpoint: {cause}.") from None


def _write(folder: Path, weights: Weights, settings: dict[str, Any]) -> None:
    """Writes the weights and the config as transformers' GPT-2 wants them, with linear layers as (in, out)."""
    turned = {f"transformer.{name}": np.ascontiguousarray(x.T if ".c_" in name else x) for name, x in weights.items()}
    with staged(folder / "model.safetensors") as staging:
        save_file(turned, staging, {"format": "pt"})
    context, width = weights["wpe.weight"].shape
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_positions": context, "n_embd": width}
    config |= dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    write_json(folder / "config.json", config | settings)
