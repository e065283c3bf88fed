"""A trained model as the frozen base of adapters: its precision, its loading, and its name in an adapter's files."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open

from lmkiln.config.options import LoraOptions
from lmkiln.config.plan import FilePrecision, Storage
from lmkiln.config.units import format_bytes
from lmkiln.devices.device import Device
from lmkiln.hub.names import explain_loading
from lmkiln.hub.snapshots import is_on_hub
from lmkiln.models import lora, text_part
from lmkiln.models.adapter_files import Adapter
from lmkiln.models.builder import Model, load_model, vocabulary_parameters
from lmkiln.models.configs import Config, quantization_of, read_config, shape_of
from lmkiln.models.frozen import BYTES, hold, widen_all_but_frozen_matrices
from lmkiln.models.kind import ModelKind
from lmkiln.util.errors import require_extra
from lmkiln.util.events import Reporter

# As safetensors and configs spell them.
_HALVES: dict[str, FilePrecision] = {"BF16": "bf16", "F16": "fp16", "bfloat16": "bf16", "float16": "fp16"}
_MOST_FOR_WEIGHTS = 0.8  # Of a device's memory, when a model is used. An estimate that leaves room for its cache.


@dataclass(frozen=True)
class FrozenBase:
    """`place` may stand for an earlier adapter. Its base is then the one that is frozen, and the adapter goes on."""

    place: str
    config: Config
    kind: ModelKind
    vocab_size: int = 0
    seed: int = 0

    @property
    def _earlier(self) -> dict[str, str]:
        return getattr(self.config, "lmkiln_adapter", {})

    @property
    def _folder(self) -> str:
        return self._earlier.get("base_folder", self.place)

    def precision(self) -> FilePrecision:
        """Returns the precision of most of the weights. Without their files, the config has to be believed."""
        if quantization_of(read_config(self._folder)):
            return "bf16"
        counts: Counter[str] = Counter()
        with explain_loading(self._folder, "model"):
            for path in Path(self._folder).glob("model*.safetensors"):
                with safe_open(path, framework="pt") as file:
                    for tensor in map(file.get_slice, file.keys()):
                        counts[tensor.get_dtype()] += math.prod(tensor.get_shape())
        name = counts.most_common(1)[0][0] if counts else str(self.config.dtype).removeprefix("torch.")
        return _HALVES.get(name, "fp32")

    def load(self, precision: FilePrecision) -> tuple[Model, list[Any]]:
        """Returns the stock model, and the parameters that have to be trained whole."""
        return load_model(self.place, self.config, self.kind, self.vocab_size, self.seed, frozen_in=precision)

    def with_adapters(self, precision: FilePrecision, options: LoraOptions, has_new_tokens: bool = False) -> Model:
        """Returns the model with adapters, ready for `frozen.hold`."""
        model, whole = self.load(precision)
        if has_new_tokens:  # They may have taken spare rows of the embedding, which would never learn them.
            whole += vocabulary_parameters(model)
        lora.add_adapters(model, options, whole)
        widen_all_but_frozen_matrices(model, also=[each for each in model.parameters() if each.requires_grad])
        if self._earlier:
            Adapter.read(self._earlier["folder"]).copy_into(model)
        return model

    def for_use(self, storage: Storage, device: Device) -> Model:
        """Returns the model with compact matrices. Merging would copy them all, so any adapter stays apart."""
        if self._earlier:
            require_extra("peft", "lora", "An adapter on so large a model")
            rank = Adapter.read(self._earlier["folder"]).rank
            model = self.with_adapters(self.precision(), LoraOptions(rank=rank))
        else:
            model, _ = self.load(self.precision())
        hold(model.requires_grad_(False), storage, device.torch)
        return model

    def peft_name(self, given: str) -> str:
        """Returns the Hub name or the folder by which an adapter names this base. `given` is what --base said."""
        name = self._earlier.get("base_name", given)
        return name if is_on_hub(name) else str(Path(self._folder).absolute())

    def backbone_name(self) -> str | None:
        """Returns the backbone's name for someone who loads all of a multimodal base, or None for any other base."""
        return text_part.backbone_name(self._folder) if text_part.holds_more_than(self._folder, self.config) else None


def load_to_fit(
    place: str, config: Config, kind: ModelKind, device: Device, reporter: Reporter
) -> tuple[Model, list[Any]]:
    """Does what `load_model` does, but holds a generating model that is too large for fp32 as training would."""
    room = _MOST_FOR_WEIGHTS * device.memory()
    parameters = shape_of(config, kind).parameters if kind.generates else 0
    if 4 * parameters <= room:
        return load_model(place, config, kind)
    base = FrozenBase(place, config, kind)
    storage: Storage = base.precision()
    if BYTES[storage] * parameters > room:
        storage = "nf4"
        require_extra("bitsandbytes", "qlora", f"This model fits {device.name} only in 4 bits, which")
        reporter.notice(
            f"The model's layers are rounded to 4 bits, as {device.name} has {format_bytes(device.memory())}."
        )
    return base.for_use(storage, device), []
