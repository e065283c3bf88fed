"""Starts a small new model's embedding and output layer from counts of the training text.

That costs a second or two, and draws on far more text than a short budget can step through. Rare tokens gain most.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.models.builder import Model, aimed_biases
from lmkiln.models.cooccurrence import count_bigrams, count_partners, fit_bigrams, fit_partners, normalised
from lmkiln.models.kernels.matmuls import Matmuls

_LOOKING_BACK = 6.0  # What a decoder's head adds to the attention score of the position that it is aimed at.
_FIRST_OUTPUT_GAIN = 0.2
_COUNTED_SHARE = 0.9  # Of a shared embedding. The random rest keeps translations apart from each other.


@torch.no_grad()
def start_decoder(model: Model, passages: Iterable[np.ndarray], matmuls: Matmuls, seed: int) -> None:
    """Its blocks are still the identity, so it begins as the best bigram model that its width can hold."""
    embedding, output = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    torch.manual_seed(seed)
    inputs, outputs = fit_bigrams(count_bigrams(passages, len(embedding)), embedding.shape[1], matmuls)
    embedding.copy_(inputs)
    output.copy_(outputs)
    _aim_heads_back(model, inputs.mean(0))


def _aim_heads_back(model: Model, mean: Tensor) -> None:
    """Qwen3 has no biases, but the fitted embeddings all share a direction that can serve as one."""
    config = model.config
    offsets = -1 - torch.arange(config.num_attention_heads) * config.num_key_value_heads // config.num_attention_heads
    query, key = aimed_biases(model.model.rotary_emb.inv_freq.cpu(), offsets, _LOOKING_BACK)
    biases, constant = (query, key[: config.num_key_value_heads]), mean / mean.square().sum().clamp_min(1)
    for layer in model.model.layers:
        for linear, bias in zip((layer.self_attn.q_proj, layer.self_attn.k_proj), biases, strict=True):
            linear.weight.copy_(0.5 * linear.weight.cpu() + bias.flatten().outer(constant))


@torch.no_grad()
def start_encoder(model: Model, passages: Iterable[np.ndarray], matmuls: Matmuls, seed: int) -> None:
    """Half of each vector says what follows a token, and half what goes before it."""
    embedding, output = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    torch.manual_seed(seed)
    counts, half = count_bigrams(passages, len(embedding)), embedding.shape[1] // 2
    seen, fits = counts.sum(1), [fit_bigrams(table, half, matmuls) for table in (counts.T.contiguous(), counts)]
    inputs, outputs = (torch.cat(halves, 1) for halves in zip(*fits, strict=True))
    embedding.copy_(normalised(inputs - seen @ inputs / seen.sum()).where(seen[:, None] > 0, embedding.cpu()))
    output.copy_(outputs - outputs.mean(0))
    model.head.norm.weight.fill_(_FIRST_OUTPUT_GAIN)  # What reaches the output layer means nothing yet.


@torch.no_grad()
def start_translator(model: Model, pairs: Sequence[tuple[list[int], list[int]]], seed: int) -> None:
    """Words start near their translations, and the last layer passes on the source words that it attends to."""
    embedding, decoder = model.model.shared.weight, model.model.decoder
    torch.manual_seed(seed)
    random, (size, width) = embedding.cpu(), embedding.shape
    vectors = fit_partners(count_partners(pairs, size), width) @ _rotation(width) * random.std()
    share = _COUNTED_SHARE * F.normalize(vectors).norm(dim=1, keepdim=True)
    embedding.copy_(share * vectors + (1 - share**2).sqrt() * random)
    attention, rotation = decoder.layers[-1].encoder_attn, _rotation(width)
    attention.v_proj.weight.copy_(rotation)
    attention.out_proj.weight.copy_(decoder.layer_norm.weight.cpu()[:, None] * rotation.T)


def _rotation(width: int) -> Tensor:
    return torch.nn.init.orthogonal_(torch.empty(width, width))
