"""lmkiln's tuned initialisation of new Qwen3, ModernBERT and mBART models.

Its numbers are estimates. The races in benchmarks/race.py measure them only together.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from lmkiln.models.builder import Model

_BLOCK_OUTPUTS = ("o_proj", "down_proj", ".Wo")
_NEIGHBOUR_PULL = 8.0  # What the biases add to the attention score of the position that a head is aimed at.


@torch.no_grad()
def initialise_untied(model: "Model", output_layer: nn.Module) -> None:
    """Starts every block as the identity and the output as uniform, so that full rates are safe from step one."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding):
            module.weight.normal_()
        elif name.endswith(_BLOCK_OUTPUTS) or module is output_layer:
            module.weight.zero_()
        elif isinstance(module, nn.Linear):
            module.weight.normal_(std=module.in_features**-0.5)
    if model.config.model_type == "modernbert" and model.config.attention_bias:
        _aim_heads_at_neighbours(model)


@torch.no_grad()
def initialise_mbart(model: "Model") -> None:
    """Starts blocks as the identity, and positions as waves, so that nearby ones are alike from the start."""
    width = model.config.d_model
    deviation = 0.7 * width**-0.5
    for name, module in model.named_modules():
        if name.endswith(("out_proj", "fc2")):
            module.weight.zero_()
        elif isinstance(module, nn.Linear) and module is not model.lm_head:
            module.weight.normal_(std=module.in_features**-0.5)
    model.model.shared.weight.normal_(std=deviation)
    for side in (model.model.encoder, model.model.decoder):
        positions = side.embed_positions.weight
        angles = torch.arange(len(positions))[:, None] * 200 ** -torch.linspace(0, 1, width // 2) * 1.5
        positions.copy_(1.4 * deviation * torch.cat([angles.sin(), angles.cos()], 1))
    # Otherwise the tied output layer would begin by predicting its own input.
    model.model.decoder.layer_norm.weight[::2] = -1


def _aim_heads_at_neighbours(model: "Model") -> None:
    """Has the heads attend to the tokens at offsets -1, 1, -2, 2 and so on up to 4.

    A masked position has nothing of its own to go on, so a new encoder idles until its heads find those nearby.
    """
    backbone = model.base_model
    heads = torch.arange(model.config.num_attention_heads)
    offsets = (heads // 2 % 4 + 1) * (heads % 2 * 2 - 1)
    biases = torch.cat(aimed_biases(backbone.rotary_emb.full_attention_inv_freq, offsets, _NEIGHBOUR_PULL)).flatten()
    for layer in backbone.layers:
        layer.attn.Wqkv.bias.zero_()
        layer.attn.Wqkv.bias[: len(biases)] = biases
        layer.attn.Wqkv.weight[: len(biases)] *= 0.5


def aimed_biases(frequencies: Tensor, offsets: Tensor, pull: float) -> tuple[Tensor, Tensor]:
    """Returns the query and key biases that add `pull` to each head's score for the token at that head's offset.

    With rotary positions, a query bias that is the key bias turned by n steps looks n tokens away.
    """
    lengths = (pull * (2 * len(frequencies)) ** 0.5 * frequencies / frequencies.sum()).sqrt()

    def turned(angles: Tensor) -> Tensor:
        return torch.cat([lengths * angles.cos(), lengths * angles.sin()], 1)

    return turned(offsets[:, None] * frequencies), turned(torch.zeros(len(offsets), 1))
