"""Starts a small new model's embedding and output layer from counts of the training text.

That costs a second or two, and draws on far more text than a short budget can step through. Rare tokens gain most.
The numbers here are estimates. The races in benchmarks/race.py measure them only together.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.models.builder import Model
from lmkiln.models.cooccurrence import fit_bigrams, fit_partners, normalised
from lmkiln.models.initialisation import aimed_biases
from lmkiln.models.pair_counts import count_bigrams, count_partners

_LOOKING_BACK = 6.0  # What a decoder's head adds to the attention score of the position that it is aimed at.
_FIRST_OUTPUT_GAIN = 0.2  # It is low because what first reaches an encoder's output layer means nothing.
_COUNTED_SHARE = 0.9  # The random rest of a shared embedding keeps translations apart from each other.


@torch.no_grad()
def start_decoder(model: Model, passages: Iterable[np.ndarray], seed: int) -> None:
    """Starts a Qwen3, whose blocks are still the identity, as the best bigram model that its width can hold."""
    embedding = model.get_input_embeddings().weight
    output = model.get_output_embeddings().weight
    torch.manual_seed(seed)
    inputs, outputs = fit_bigrams(count_bigrams(passages, len(embedding)), embedding.shape[1])
    embedding.copy_(inputs)
    output.copy_(outputs)
    _aim_heads_back(model, inputs.mean(0))


def _aim_heads_back(model: Model, mean: Tensor) -> None:
    """Has the heads attend to the tokens at offsets -1, -2 and so on.

    Qwen3 has no biases, but the fitted embeddings all share a direction, their `mean`, that can serve as one.
    """
    config = model.config
    offsets = -1 - torch.arange(config.num_attention_heads) * config.num_key_value_heads // config.num_attention_heads
    query, key = aimed_biases(model.model.rotary_emb.inv_freq.cpu(), offsets, _LOOKING_BACK)
    biases = (query, key[: config.num_key_value_heads])
    constant = mean / mean.square().sum().clamp_min(1)
    for layer in model.model.layers:
        for linear, bias in zip((layer.self_attn.q_proj, layer.self_attn.k_proj), biases, strict=True):
            linear.weight.copy_(0.5 * linear.weight.cpu() + bias.flatten().outer(constant))


@torch.no_grad()
def start_encoder(model: Model, passages: Iterable[np.ndarray], seed: int) -> None:
    """Starts a ModernBERT with half of each vector saying what follows a token, and half what goes before it."""
    embedding = model.get_input_embeddings().weight
    output = model.get_output_embeddings().weight
    torch.manual_seed(seed)
    table = count_bigrams(passages, len(embedding))
    seen = table.row_sums(table.counts)
    fits = [fit_bigrams(each, embedding.shape[1] // 2) for each in (table.transposed, table)]
    inputs, outputs = (torch.cat(halves, 1) for halves in zip(*fits, strict=True))
    embedding.copy_(normalised(inputs - seen @ inputs / seen.sum()).where(seen[:, None] > 0, embedding.cpu()))
    output.copy_(outputs - outputs.mean(0))
    model.head.norm.weight.fill_(_FIRST_OUTPUT_GAIN)


@torch.no_grad()
def start_translator(model: Model, pairs: Sequence[tuple[list[int], list[int]]], seed: int) -> None:
    """Starts an mBART with words near their translations, and a last layer that passes on the words it attends to."""
    embedding = model.model.shared.weight
    decoder = model.model.decoder
    torch.manual_seed(seed)
    random = embedding.cpu()
    size, width = embedding.shape
    vectors = fit_partners(count_partners(pairs, size), width) @ _rotation(width) * random.std()
    share = _COUNTED_SHARE * F.normalize(vectors).norm(dim=1, keepdim=True)
    embedding.copy_(share * vectors + (1 - share**2).sqrt() * random)
    attention = decoder.layers[-1].encoder_attn
    rotation = _rotation(width)
    attention.v_proj.weight.copy_(rotation)
    attention.out_proj.weight.copy_(decoder.layer_norm.weight.cpu()[:, None] * rotation.T)


def _rotation(width: int) -> Tensor:
    return torch.nn.init.orthogonal_(torch.empty(width, width))
