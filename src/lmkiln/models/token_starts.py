"""Starts the embeddings of added tokens, so that a short run can make use of them."""

from collections.abc import Sequence

import torch

from lmkiln.models.builder import Model


@torch.no_grad()
def start_as_scale(model: Model, ids: Sequence[int]) -> None:
    """Lays tokens for rising values along a curve, so that what is learnt of one carries over to its neighbours.

    The curve is three waves. Their weights are estimates, which fall so that neighbours stay close.
    """
    table = model.get_input_embeddings().weight
    angles = torch.linspace(0, torch.pi, len(ids))[:, None] * torch.tensor([1.0, 2.0, 4.0])
    waves = torch.cat([angles.cos(), angles.sin()], 1) * torch.tensor([1.0, 0.7, 0.4]).repeat(2)
    features = torch.nn.functional.normalize(torch.cat([torch.ones(len(ids), 1), waves], 1), dim=1)
    directions = torch.randn(features.shape[1], table.shape[1], generator=torch.Generator().manual_seed(ids[0]))
    table[list(ids)] = table.mean(0) + table.std(0) * (features @ directions).to(table.device)


@torch.no_grad()
def start_like(model: Model, token: int, others: Sequence[int]) -> None:
    """Starts a token as the mean of others, in both the embedding and the output layer."""
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight[token] = layer.weight[list(others)].mean(0)
