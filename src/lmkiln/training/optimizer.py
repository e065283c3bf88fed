"""Muon for the matrices inside the layers, and AdamW for the rest. All state is keyed by parameter name."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from lmkiln.config.plan import Precision, Rates
from lmkiln.devices.device import DTYPES
from lmkiln.distributed.fsdp import is_sharded, joined_rows, local, own_rows
from lmkiln.distributed.group import Group
from lmkiln.models.builder import Model, output_layer
from lmkiln.models.kernels.matmuls import matmuls_for

# Each round's odd quintic. The three are minimax fits that take singular values from 0.02 to within 0.1 of 1.
# The five are those of torch.optim.Muon.
_NEWTON_SCHULZ = {
    3: [(7.2995, -20.1713, 14.4543), (3.3273, -2.6377, 0.5780), (2.2230, -1.5775, 0.3975)],
    5: [(3.4445, -4.7750, 2.0315)] * 5,
}
_MOST_STACKED_ELEMENTS = 2**26  # Bounds the memory of the matrices that are orthogonalised at once.
ADAM_EPSILON = 1e-10


@dataclass
class _ParameterGroup:
    """The parameters that AdamW updates with one rate and one decay."""

    lr: float
    weight_decay: float
    names: list[str] = field(default_factory=list)


class Optimizer:
    """Takes the same steps as torch's Muon and AdamW, with matrices of one shape stacked and shared among the ranks.

    Under FSDP, each rank updates only its own rows. With `updates_used_rows`, a row of the tokens' embedding that has
    no gradient in a step is left as it is, and so is its state.
    """

    def __init__(self, model: Model, rates: Rates, precision: Precision, group: Group) -> None:
        self._rates = rates
        self._ranks = group
        self._orthogonalise = partial(orthogonalise, precision=precision, rounds=rates.orthogonalising_rounds)
        self.parameters: dict[str, Tensor] = {
            name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad
        }
        self.state: dict[str, Tensor] = {}
        self._stacks: dict[tuple[int, ...], list[str]] = defaultdict(list)  # Muon's matrices, by shape.
        self._groups = {
            "matrix": _ParameterGroup(rates.matrix_lr, rates.weight_decay),
            "output": _ParameterGroup(rates.output_lr, rates.weight_decay),
            "embedding": _ParameterGroup(rates.embedding_lr, 0.0),
            "vector": _ParameterGroup(rates.vector_lr, 0.0),
        }
        embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
        output = output_layer(model).weight
        self._is_sharded = any(map(is_sharded, self.parameters.values()))
        self._tables: dict[str, _ParameterGroup] = {}  # Those that are updated by rows.
        for name, parameter in self.parameters.items():
            if id(parameter) in embeddings:
                kind = "embedding"
            elif parameter is output:
                kind = "output"
            else:
                kind = "matrix" if parameter.ndim >= 2 else "vector"
            self.state[f"momentum.{name}"] = torch.zeros_like(parameter)
            if kind == "matrix" and parameter.ndim == 2 and rates.name == "muon":
                self._stacks[tuple(parameter.shape)].append(name)
                continue
            self.state[f"variance.{name}"] = torch.zeros_like(parameter)
            if self._is_updated_by_rows(model, parameter):
                self._tables[name] = self._groups[kind]
                if group.size == 1:  # Several ranks sum dense gradients, and then find the same rows in them.
                    _use_sparse_gradients(model, parameter)
            else:
                self._groups[kind].names.append(name)

    def _is_updated_by_rows(self, model: Model, parameter: Tensor) -> bool:
        """Only a CPU gains from it. An accelerator would have to wait to learn which rows were used."""
        if not (self._rates.updates_used_rows and parameter.is_cpu):
            return False
        if parameter is output_layer(model).weight:
            return self._rates.updates_used_output_rows
        return parameter is model.get_input_embeddings().weight

    def zero_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def gradient_norm(self) -> Tensor:
        """Returns the norm of the gradients that this rank holds."""
        return nn.utils.get_total_norm(self._gradients())

    def divide_gradients(self, divisor: float) -> None:
        torch._foreach_div_(self._gradients(), divisor)

    def _gradients(self) -> list[Tensor]:
        gradients = []
        for parameter in self.parameters.values():
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()  # This sums each token's repeats.
                gradients.append(parameter.grad.values())
            elif parameter.grad is not None:
                gradients.append(parameter.grad)
        return self._own(gradients)

    def _own(self, tensors: list[Tensor]) -> list[Tensor]:
        """Returns this rank's rows of each tensor."""
        return list(map(local, tensors)) if self._is_sharded else tensors

    def _state_of(self, kind: str, names: list[str]) -> list[Tensor]:
        return self._own([self.state[f"{kind}.{name}"] for name in names])

    @torch.no_grad()
    def step(self, factor: float, update: int, gradient_norm: float) -> None:
        """Applies update number `update`, counted from 1, at `factor` times the peak rates."""
        # Clipping divides the gradients by this.
        excess = gradient_norm / self._rates.clip if 0 < self._rates.clip < gradient_norm else None
        for (rows, columns), names in self._stacks.items():
            size = max(1, _MOST_STACKED_ELEMENTS // (rows * columns))
            for start in range(0, len(names), size):
                self._muon(names[start : start + size], self._rates.matrix_lr * factor, excess)
        for group in self._groups.values():
            names, parameters, gradients = self._having_gradients(group.names)
            if names:
                state = (self._state_of("momentum", names), self._state_of("variance", names))
                self._adamw(parameters, gradients, *state, group, factor, update, excess)
        for name in self._tables:
            self._update_used_rows(name, factor, update, excess)

    def _having_gradients(self, names: list[str]) -> tuple[list[str], list[Tensor], list[Tensor]]:
        """Returns the names, weights and gradients of those among these parameters that the step used."""
        used = []
        parameters = []
        gradients = []
        for name in names:
            parameter = self.parameters[name]
            if parameter.grad is not None:
                used.append(name)
                parameters.append(parameter)
                gradients.append(parameter.grad)
        return used, self._own(parameters), self._own(gradients)

    def _muon(self, names: list[str], lr: float, excess: float | None) -> None:
        names, parameters, gradients = self._having_gradients(names)
        if not names:
            return
        if excess:
            torch._foreach_div_(gradients, excess)
        momenta = self._state_of("momentum", names)
        torch._foreach_lerp_(momenta, gradients, 1 - self._rates.momentum)
        torch._foreach_lerp_(gradients, momenta, self._rates.momentum)  # Nesterov's look ahead.
        rows, columns = self.parameters[names[0]].shape
        stack = torch.stack(gradients)
        if self._is_sharded:
            stack = joined_rows(stack, rows, self._ranks)
        updates = self._ranks.share(self._orthogonalise, stack)
        if self._is_sharded:
            updates = updates[:, own_rows(rows, self._ranks)]
        if self._rates.weight_decay:
            torch._foreach_mul_(parameters, 1 - lr * self._rates.weight_decay)
        torch._foreach_add_(parameters, updates.unbind(), alpha=-lr * max(1, rows / columns) ** 0.5)

    def _update_used_rows(self, name: str, factor: float, update: int, excess: float | None) -> None:
        """Takes AdamW's step on copies of the table's rows that have a gradient, and writes them back."""
        names, tables, gradients = self._having_gradients([name])
        if not names:
            return
        rows, gradient = _used_rows(gradients[0])
        tables += [*self._state_of("momentum", names), *self._state_of("variance", names)]
        weight, momentum, variance = (table.index_select(0, rows) for table in tables)
        self._adamw([weight], [gradient], [momentum], [variance], self._tables[name], factor, update, excess)
        for table, updated in zip(tables, (weight, momentum, variance), strict=True):
            table.index_copy_(0, rows, updated)

    def _adamw(
        self,
        parameters: list[Tensor],
        gradients: list[Tensor],
        momenta: list[Tensor],
        variances: list[Tensor],
        group: _ParameterGroup,
        factor: float,
        update: int,
        excess: float | None,
    ) -> None:
        device = parameters[0].device
        # Clipping inside the fused step saves a pass over the gradients. Apple's GPU can't.
        scale = None
        if excess and device.type == "mps":
            torch._foreach_div_(gradients, excess)
        elif excess:
            scale = torch.full((), excess, device=device)
        adamw(
            parameters,
            gradients,
            momenta,
            variances,
            [],
            list(torch.full((len(parameters),), update - 1.0, device=device).unbind()),
            fused=True,
            grad_scale=scale,
            amsgrad=False,
            beta1=self._rates.betas[0],
            beta2=self._rates.betas[1],
            lr=group.lr * factor,
            weight_decay=group.weight_decay,
            eps=ADAM_EPSILON,
            maximize=False,
        )


def _use_sparse_gradients(model: Model, weight: Tensor) -> None:
    for module in model.modules():
        if isinstance(module, nn.Embedding) and module.weight is weight:
            module.sparse = True


def _used_rows(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the numbers and the values of the rows that aren't all zero, of a sparse or a dense gradient."""
    if gradient.is_sparse:
        gradient = gradient.coalesce()
        numbers = gradient.indices()[0]
        gradient = gradient.values()
    else:
        numbers = torch.arange(len(gradient))
    is_used = gradient.any(1)
    return numbers[is_used], gradient[is_used]


def orthogonalise(matrices: Tensor, precision: Precision, rounds: int) -> Tensor:
    """Returns, for each matrix of a stack, one with the same singular vectors and singular values near 1."""
    multiply = matmuls_for(precision).multiply
    dtype = DTYPES[precision]
    x: Tensor = (matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-12)).to(dtype)
    tall = x.shape[1] > x.shape[2]
    least = max(1e-12, torch.finfo(dtype).tiny)  # A gradient can be zero, and in fp16 so is 1e-12.
    for number, (a, b, c) in enumerate(_NEWTON_SCHULZ[rounds]):
        gram = multiply(x.mT, x) if tall else multiply(x, x.mT)
        if rounds == 3 and not number:  # This bounds the largest singular value more tightly, and leaves less to do.
            bound = 1.01 * torch.linalg.vector_norm(gram, dim=(1, 2), keepdim=True) + least
            x = x / bound.sqrt()
            gram = gram / bound
        mix = multiply(gram, gram, gram, beta=b, alpha=c)
        x = multiply(x, mix, x, beta=a) if tall else multiply(mix, x, x, beta=a)
    return x.float()
