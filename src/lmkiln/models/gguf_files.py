"""Reads a GGUF file through transformers. One that lmkiln exported carries the model's own settings and tokenizer."""

import io
import json
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from lmkiln.hub.names import explain_loading
from lmkiln.util.errors import InputError, import_extra
from lmkiln.util.files import staged, write_text

GGUF_MAGIC = b"GGUF"
# The key under which an export holds the text of each file that lmkiln needs to run it. llama.cpp ignores it.
FILES_KEY = "lmkiln.files"
CARRIED_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)


def read_gguf(file: Path, **settings: Any) -> Any:
    """Returns the stock model with the file's weights, in fp32."""
    import torch
    from transformers import AutoModelForCausalLM

    with redirect_stderr(io.StringIO()):  # Its progress bar.
        return AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32, **settings)


def write_stock_folder(file: Path, folder: Path) -> None:
    """Fills the folder with the model that an export holds."""
    gguf = import_extra("gguf", "gguf", f"Reading {file.name}")
    from safetensors.torch import save_file

    from lmkiln.models.builder import quiet_transformers
    from lmkiln.models.configs import read_config

    with explain_loading(str(file), "model"), quiet_transformers():
        field = gguf.GGUFReader(file).get_field(FILES_KEY)
        if field is None:
            raise InputError(
                f"{file} doesn't carry what lmkiln needs to run it. Export the model again, or run this file with "
                "llama.cpp: llama-server -m FILE"
            )
        texts = {name: text for name, text in json.loads(field.contents()).items() if name in CARRIED_FILES}
        for name, text in texts.items():
            write_text(folder / name, text)
        model = read_gguf(file, config=read_config(str(folder)))
        with staged(folder / "model.safetensors") as staging:
            save_file({name: x.contiguous() for name, x in model.named_parameters()}, staging, {"format": "pt"})
