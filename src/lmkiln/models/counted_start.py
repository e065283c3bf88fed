"""Starts a new model from counts of the training text, with heads that already read the neighbouring tokens.

That costs a second or two, and draws on far more text than a short budget can step through. Rare tokens gain most.
The numbers here are estimates. The races in benchmarks/race.py measure them only together.
"""

from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.models.builder import Model
from lmkiln.models.cooccurrence import fit_bigrams, fit_partners, normalised
from lmkiln.models.initialisation import aimed_biases
from lmkiln.models.pair_counts import count_bigrams, count_partners

_LOOKING_BACK = 6.0  # What a decoder's head adds to the attention score of the position that it is aimed at.
_LOOKING_ACROSS = 4.0  # The same for a place in the source, which is less sure.
_FIRST_OUTPUT_GAIN = 0.3  # It is low because an encoder's first guesses, from two neighbours, are rough.
_NEIGHBOUR_GAIN = 1.7  # How strongly a neighbour's vector is copied, beside a token's own.
_COUNTED_SHARE = 0.9  # The random rest of a shared embedding keeps translations apart from each other.
_POSITION_FEATURES = 16  # How many of a translator's features hold the position, and nothing else.
_POSITION_SHARE = 0.35  # Of the variance of its inputs.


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
    mean = seen @ inputs / seen.sum()
    embedding.copy_(normalised((inputs - mean).where(seen[:, None] > 0, mean)))  # The mask is never seen.
    output.copy_(outputs - outputs.mean(0))
    _copy_neighbours(model)
    model.head.dense.weight.copy_(0.5 * torch.eye(embedding.shape[1]))
    model.head.norm.weight.fill_(_FIRST_OUTPUT_GAIN)


def _copy_neighbours(model: Model) -> None:
    """Has the first layers fetch what the token before says will follow, and what the token after says goes before.

    The first two heads are already aimed at those. Each can carry only a part of the features, so each layer takes
    the next part.
    """
    width = model.config.hidden_size
    head_size = width // model.config.num_attention_heads
    halves = (torch.arange(width // 2, width), torch.arange(width // 2))
    for head, half in zip(range(model.config.num_attention_heads), halves, strict=False):
        for layer, features in zip(model.model.layers, half.split(head_size), strict=False):
            rows = head * head_size + torch.arange(len(features))
            layer.attn.Wqkv.weight[2 * width + rows] = 0
            layer.attn.Wqkv.weight[2 * width + rows, features] = 1
            layer.attn.Wo.weight[features, rows] = _NEIGHBOUR_GAIN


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
    if attention.head_dim >= _POSITION_FEATURES and width >= 4 * _POSITION_FEATURES:
        _aim_by_position(model.model)


def _aim_by_position(backbone: Any) -> None:
    """Keeps the first features for waves of the position, and has each head attend to a place near its own."""
    embedding = backbone.shared.weight
    width = embedding.shape[1]
    deviation = embedding.std().item()
    embedding[:, :_POSITION_FEATURES] = 0
    embedding *= (width / (width - _POSITION_FEATURES)) ** 0.5
    frequencies = 1.5 * 40 ** -torch.linspace(0, 1, _POSITION_FEATURES // 2)
    amplitude = deviation * (width * _POSITION_SHARE / (1 - _POSITION_SHARE) / len(frequencies)) ** 0.5
    for side in (backbone.encoder, backbone.decoder):
        positions = side.embed_positions.weight
        angles = torch.arange(len(positions)).outer(frequencies)
        positions.zero_()
        positions[:, :_POSITION_FEATURES] = amplitude * torch.cat([angles.sin(), angles.cos()], 1)
    for layer in backbone.encoder.layers:
        _aim(layer.self_attn, frequencies, (-1, 1, 2, -2), _LOOKING_BACK)
    for layer in backbone.decoder.layers:
        _aim(layer.self_attn, frequencies, (-1, -2, -1, -3), _LOOKING_BACK)
        _aim(layer.encoder_attn, frequencies, (0, 0, -1, 1), _LOOKING_ACROSS)


def _aim(attention: Any, frequencies: Tensor, offsets: Sequence[int], pull: float) -> None:
    """Adds about `pull` to each head's score for the place at its offset, by turning its query's waves that far."""
    scale = (pull * attention.head_dim**0.5 / attention.embed_dim / _POSITION_SHARE) ** 0.5
    query = attention.q_proj.weight.mul_(0.5)
    key = attention.k_proj.weight.mul_(0.5)
    for head, offset in zip(range(attention.num_heads), cycle(offsets)):
        cos = (offset * frequencies).cos().diag()
        sin = (offset * frequencies).sin().diag()
        rows = slice(head * attention.head_dim, head * attention.head_dim + _POSITION_FEATURES)
        query[rows, :_POSITION_FEATURES] = scale * torch.cat([torch.cat([cos, sin], 1), torch.cat([-sin, cos], 1)])
        key[rows, :_POSITION_FEATURES] = scale * torch.eye(_POSITION_FEATURES)


def _rotation(width: int) -> Tensor:
    return torch.nn.init.orthogonal_(torch.empty(width, width))
