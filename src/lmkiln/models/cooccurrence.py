"""Vectors for tokens, fitted to counts of which tokens occur together.

The work grows with the pairs that were seen, and not with the square of the vocabulary. The exponents, rates and
passes here are estimates. The races in benchmarks/race.py measure them only together.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adam import adam

from lmkiln.models.pair_counts import SparseTable
from lmkiln.models.token_sampler import TokenSample, TokenSampler

_PASSES = 6  # How often refining goes over the table.
_PARTS = 16  # How many steps a pass takes.
_PRIOR_COUNT = 20  # How many sightings of a token it takes to outweigh the overall frequencies.
_SAMPLED_COLUMNS = 384
_SAMPLED_ROWS = 64


def fit_bigrams(table: SparseTable, width: int) -> tuple[Tensor, Tensor]:
    """Returns a vector for each row and each column, whose dot products are logits."""
    column_counts = table.column_sums(table.counts)
    overall = (column_counts + 0.5) / (column_counts + 0.5).sum()
    inputs, outputs = _factorise(table, overall, width)
    sampler = TokenSampler(column_counts, _SAMPLED_COLUMNS)
    parts = [_Part(table.every_nth_row(first, _PARTS), inputs[first::_PARTS], overall) for first in range(_PARTS)]
    output_adam = _Adam(outputs, betas=(0.6, 0.95))
    steps = _PASSES * _PARTS
    for step in range(steps):
        part = parts[step % _PARTS]
        warmup = min(1, (step + 1) / 6)
        decay = min(1, 2 * (1 - step / steps))
        d_inputs, d_outputs = part.gradients(outputs, sampler.draw(step))
        part.adam.step(d_inputs, 0.3 * decay)
        output_adam.step(d_outputs, 0.012 * warmup * decay)
    for first, part in enumerate(parts):
        inputs[first::_PARTS] = normalised(part.inputs)
    return inputs, outputs


def normalised(vectors: Tensor) -> Tensor:
    return F.rms_norm(vectors, vectors.shape[1:], eps=1e-6)


def _factorise(table: SparseTable, overall: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Returns a first fit, by a low-rank SVD of the pointwise mutual information in which frequent tokens weigh more.

    The last dimension is alike in all inputs, and carries the overall frequencies.
    """
    seen = table.row_sums(table.counts) + _PRIOR_COUNT
    # This is measured from the value that a row's unseen pairs all share, so that they stay zero.
    pmi = (table.counts / table.of_columns(overall) / table.of_rows(_PRIOR_COUNT + 0.1 * seen)).log1p()
    row_means = table.row_sums(pmi * table.of_columns(overall))
    column_means = table.column_sums(pmi * table.of_rows(overall)) - overall @ row_means
    row_weights = seen**0.35
    column_weights = overall**0.35
    means = (
        torch.stack([row_means * row_weights, row_weights], 1),
        torch.stack([column_weights, column_means * column_weights], 1),
    )
    left, values, right = table.svd(
        pmi * table.of_rows(row_weights) * table.of_columns(column_weights), width - 1, means
    )
    inputs = left / row_weights[:, None] * values.sqrt()
    outputs = right / column_weights[:, None] * values.sqrt()
    scale = _rms(inputs)
    padding = (0, width - len(values))
    inputs = F.pad(inputs / scale, padding)
    outputs = F.pad(outputs * scale, padding)
    constant = 0.7 * width**0.5
    bias = overall.log() + column_means
    inputs[:, -1] = constant
    outputs[:, -1] = (bias - bias.mean()) / constant
    return normalised(inputs), outputs * _rms(inputs)


def _rms(vectors: Tensor) -> Tensor:
    return vectors.square().mean().sqrt() + 1e-12


class _Adam:
    """Updates one tensor in place. torch's class would take a second to load its compiler."""

    def __init__(self, weight: Tensor, betas: tuple[float, float]) -> None:
        self._weight = weight
        self._momentum = torch.zeros_like(weight)
        self._variance = torch.zeros_like(weight)
        self._steps = torch.zeros(())
        self._betas = betas

    def step(self, gradient: Tensor, lr: float) -> None:
        adam(
            [self._weight],
            [gradient],
            [self._momentum],
            [self._variance],
            [],
            [self._steps],
            fused=True,
            amsgrad=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            lr=lr,
            weight_decay=0,
            eps=1e-12,
            maximize=False,
        )


class _Part:
    """Some rows of the table, with their vectors."""

    def __init__(self, table: SparseTable, inputs: Tensor, overall: Tensor) -> None:
        self.inputs = inputs.clone()
        self.adam = _Adam(self.inputs, betas=(0.3, 0.95))
        self._table = table
        self._overall = overall
        seen = table.row_sums(table.counts) + _PRIOR_COUNT
        # A row's wanted distribution is these shares in its cells, and the overall frequencies for the rest.
        self._shares = table.counts / table.of_rows(seen)
        self._prior_shares = _PRIOR_COUNT / seen
        self._weights = seen**0.75

    def gradients(self, outputs: Tensor, sample: TokenSample) -> tuple[Tensor, Tensor]:
        """Returns the gradients of the loss in forward/sampled_loss.py, for the inputs and for the outputs."""
        table = self._table
        hidden = normalised(self.inputs)
        drawn = outputs.index_select(0, sample.tokens)
        logits = torch.addmm(-sample.log_chances[sample.tokens], hidden, drawn.T)
        probabilities = logits.softmax(1)
        log_totals = logits.amax(1) - probabilities.amax(1).log()

        # Each seen pair pulls its two vectors together, and each row pushes the drawn tokens away by as much in all.
        corrections = sample.log_chances.index_fill(0, sample.tokens, torch.inf)
        lacking = (
            table.of_rows(log_totals) + table.of_columns(corrections) - table.products(hidden, outputs)
        ).sigmoid()
        pulls = self._shares * lacking
        pushes = table.row_sums(pulls) + self._prior_shares
        d_hidden = pushes[:, None] * (probabilities @ drawn) - table.times(pulls, outputs)
        d_hidden -= self._prior_shares.outer(self._overall @ outputs)
        d_inputs = d_hidden - hidden * (d_hidden * hidden).mean(1, keepdim=True)  # A norm undoes any change of length.

        d_outputs = self._expected_pushes(hidden, outputs, sample, probabilities, log_totals, pushes * self._weights)
        d_outputs -= table.transposed_times(pulls, hidden * self._weights[:, None])
        d_outputs.addr_(self._overall, (self._weights * self._prior_shares) @ hidden, alpha=-1)
        return d_inputs, d_outputs

    @staticmethod
    def _expected_pushes(
        hidden: Tensor, outputs: Tensor, sample: TokenSample, probabilities: Tensor, log_totals: Tensor, weights: Tensor
    ) -> Tensor:
        """Returns the push that each output gets in a step on average, as judged from a few of the rows.

        A rare token is pulled in every step and drawn in few, and Adam would take its real pushes for outliers.
        """
        rows = torch.multinomial(weights, _SAMPLED_ROWS, replacement=True)
        few = hidden[rows]
        log_chances = sample.log_chances[:, None]
        if_drawn = torch.addmm(-log_totals[rows], outputs, few.T).sub_(log_chances).sigmoid_()
        pushes = if_drawn.mul_(log_chances.exp()) @ (few * weights.sum() / _SAMPLED_ROWS)
        is_certain = sample.log_chances[sample.tokens] == 0
        pushes[sample.tokens[is_certain]] = (probabilities.T @ (hidden * weights[:, None]))[is_certain]
        return pushes


def fit_partners(table: SparseTable, width: int) -> Tensor:
    """Returns a vector for each token, near those of its likely translations, or zero if it was never counted."""
    as_source = table.row_sums(table.counts)
    as_target = table.column_sums(table.counts)
    both = table.of_rows(as_source + 1) * table.of_columns(as_target + 1)
    pmi = (table.counts * as_source.sum() / both).log1p()
    left, values, right = table.svd(pmi * both**0.25, width + 1)
    # The first direction says only how common a token is.
    vectors = ((left * as_source[:, None] + right * as_target[:, None]) * values.sqrt())[:, 1:]
    return normalised(F.pad(vectors, (0, width - vectors.shape[1])))
