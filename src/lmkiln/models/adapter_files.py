"""An adapter apart from its model: taken from one, put into one, and read and written in peft's format."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from lmkiln.hub.names import ADAPTER_SETTINGS, ADAPTER_WEIGHTS, explain_loading
from lmkiln.util.errors import InputError
from lmkiln.util.files import read_json, write_json

_PREFIX = "base_model.model."
_TASK_TYPES = {
    "CausalLM": "CAUSAL_LM",
    "SequenceClassification": "SEQ_CLS",
    "Seq2SeqLM": "SEQ_2_SEQ_LM",
    "TokenClassification": "TOKEN_CLS",
}
# With any of these set, an adapter is more than the product of two matrices added to the base's own weight.
_VARIANTS = (
    *("use_dora", "use_qalora", "lora_bias", "alpha_pattern", "layer_replication", "target_parameters"),
    *("trainable_token_indices", "alora_invocation_tokens"),
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # The others change the base's weights too.
_MERGE_IT = "Merge it with peft's merge_and_unload, save the result, and give that instead."


@dataclass
class Adapter:
    """Holds all that was trained, on the CPU and under the stock model's names."""

    place: str
    factors: dict[str, tuple[Tensor, Tensor]]  # For each layer, peft's A and B.
    scales: dict[str, float]
    whole: dict[str, Tensor]  # The weights that were trained whole, such as a new head.

    @property
    def rank(self) -> int:
        return max(len(down) for down, _ in self.factors.values())

    @classmethod
    def of(cls, model: Any, trained: dict[str, Tensor]) -> "Adapter":
        """Returns a model's adapter. `trained` has the entries of its `state_dict` that are trained."""
        layers = _adapted_layers(model)
        return cls(
            "",
            {x: (trained[f"{x}.lora_A.default.weight"], trained[f"{x}.lora_B.default.weight"]) for x in layers},
            {name: module.scaling["default"] for name, module in layers.items()},
            {name.replace(".base_layer", ""): x for name, x in trained.items() if ".lora_" not in name},
        )

    @classmethod
    def read(cls, place: str) -> "Adapter":
        """Reads a folder that lmkiln or peft wrote."""
        folder = Path(place)
        with explain_loading(place, "adapter"):
            settings = read_json(folder / ADAPTER_SETTINGS)
            _refuse_variants(place, settings)
            if (folder / ADAPTER_WEIGHTS).exists() or not (folder / "adapter_model.bin").exists():
                tensors = load_file(folder / ADAPTER_WEIGHTS)
            else:
                tensors = torch.load(folder / "adapter_model.bin", "cpu", weights_only=True)
            tensors = {_plain_name(name): x.float() for name, x in tensors.items() if not _is_not_for_text(name)}
            layers = [name.removesuffix(".lora_A.weight") for name in tensors if name.endswith(".lora_A.weight")]
            factors = {x: (tensors.pop(f"{x}.lora_A.weight"), tensors.pop(f"{x}.lora_B.weight")) for x in layers}
            if not factors:
                raise ValueError("it adapts no layer")
            divisor: Any = math.sqrt if settings.get("use_rslora") else float
            scales = {name: settings["lora_alpha"] / divisor(len(down)) for name, (down, _) in factors.items()}
        if other := next((name for name in tensors if ".lora_" in name), None):
            raise InputError(f"The adapter {place} has {other}, which lmkiln doesn't support.\n{_MERGE_IT}")
        return cls(place, factors, scales, tensors)

    def write(self, folder: Path, base: str, auto_class: str, dropout: float, backbone: str | None = None) -> None:
        """Writes the two files that peft reads. `backbone` is the backbone's name, if the base calls it otherwise."""

        def named(name: str) -> str:
            return re.sub(r"^model(?=\.)", backbone, name) if backbone else name

        tensors = {name: x.clone() for name, x in self.whole.items()}  # Tied weights are stored once for each name.
        for name, (down, up) in self.factors.items():
            tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
        tensors = {_PREFIX + named(name): x.contiguous() for name, x in tensors.items()}
        save_file(tensors, folder / ADAPTER_WEIGHTS, {"format": "pt"})
        repo, _, revision = (base, "", "") if Path(base).exists() else base.partition("@")
        settings = {
            "peft_type": "LORA",
            "task_type": _TASK_TYPES.get(auto_class.removeprefix("AutoModelFor")),
            "base_model_name_or_path": repo,
            "revision": revision or None,
            "inference_mode": True,
            "r": self.rank,
            "lora_alpha": self.rank * max(self.scales.values()),
            "lora_dropout": dropout,
            "target_modules": list(map(named, self.factors)),
            "modules_to_save": sorted({named(name).rpartition(".")[0] for name in self.whole} - {""}) or None,
        }
        write_json(folder / ADAPTER_SETTINGS, settings)

    def merged(self, model: Any, name: str, weight: Tensor) -> Tensor:
        """Returns a parameter of the base with the adapter's change, in fp32 if it has any."""
        weight = self.whole.get(name, weight)
        layer = name.removesuffix(".weight")
        if layer not in self.factors:
            return weight
        down, up = self.factors[layer]
        module = model.get_submodule(layer)
        if isinstance(getattr(module, "base_layer", module), Conv1D):
            down, up = up.T, down.T
        return torch.addmm(weight.float(), up, down, alpha=self.scales[layer])

    @torch.no_grad()
    def apply_to(self, model: Any, merges: bool, may_drop_head: bool) -> list[Tensor]:
        """Gives a stock model the whole weights, and with `merges` the rest. Returns the parameters of the former."""
        parameters = dict(model.named_parameters(remove_duplicate=False))
        shapes: dict[str, tuple[int, ...]] = {
            f"{name}.weight": (len(up), down.shape[1]) for name, (down, up) in self.factors.items()
        }
        shapes |= {name: x.shape for name, x in self.whole.items()}
        whole = []
        for name, shape in shapes.items():
            if name not in parameters or sorted(parameters[name].shape) != sorted(shape):
                if may_drop_head and name in self.whole and not name.startswith(f"{model.base_model_prefix}."):
                    continue
                raise InputError(
                    f"The adapter {self.place} doesn't fit its base as a {type(model).__name__}, which has no {name} "
                    f"of shape {list(shape)}.\nCheck base_model_name_or_path in its {ADAPTER_SETTINGS}."
                )
            if merges or name in self.whole:
                self._untie(model, name)
                parameter = model.get_parameter(name)
                parameter.data = self.merged(model, name, parameter) if merges else self.whole[name]
                whole += [parameter] if name in self.whole else []
        return whole

    def _untie(self, model: Any, name: str) -> None:
        """Gives the output layer a weight of its own, if the adapter treats it otherwise than the tied embedding."""
        output = model.get_output_embeddings()
        embedding = model.get_input_embeddings()
        if output is None or output.weight is not embedding.weight or model.get_parameter(name) is not output.weight:
            return
        names = [f"{each}.weight" for each, module in model.named_modules() if module in (output, embedding)]
        versions = [self.whole[each] for each in names if each in self.whole]
        if len(versions) < len(names) or not all(map(versions[0].equal, versions)):
            output.weight = torch.nn.Parameter(output.weight.clone())
            model.config.tie_word_embeddings = False

    @torch.no_grad()
    def copy_into(self, model: Any) -> None:
        """Starts a model's new adapters as this one. Any further rank and layers start with no effect."""
        layers = _adapted_layers(model)
        if missing := sorted(self.factors.keys() - layers.keys()):
            raise InputError(f"--base is an adapter on {missing[0]}, which --lora.targets leaves out. Add it.")
        for name, layer in layers.items():
            new_down = layer.lora_A["default"].weight
            new_up = layer.lora_B["default"].weight.zero_()
            if len(new_down) < self.rank:
                raise InputError(
                    f"--base is an adapter of rank {self.rank}, which would be trained further. "
                    f"Give --lora.rank {self.rank} or more."
                )
            if name in self.factors:
                down, up = self.factors[name]
                new_down[: len(down)] = down
                new_up[:, : len(down)] = up * (self.scales[name] / layer.scaling["default"])


def _adapted_layers(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def _refuse_variants(place: str, settings: dict[str, Any]) -> None:
    used = [name for name in _VARIANTS if settings.get(name)]
    if settings["peft_type"] != "LORA":
        used = [settings["peft_type"]]
    elif settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
        used = [settings["init_lora_weights"]]
    if used:
        raise InputError(f"The adapter {place} uses {used[0]}, and lmkiln supports only plain LoRA.\n{_MERGE_IT}")


def _plain_name(name: str) -> str:
    """Returns a tensor's name in the stock model, or in the text part of one that also takes images."""
    name = name.removeprefix(_PREFIX).replace(".base_layer", "")
    return re.sub(r"^(model\.language_model|language_model\.model|model\.text_model)\.", "model.", name)


def _is_not_for_text(name: str) -> bool:
    return bool(re.search(r"\.(vision_\w+|visual|audio_\w+|multi_modal_projector|embed_(vision|audio))\.", name))
