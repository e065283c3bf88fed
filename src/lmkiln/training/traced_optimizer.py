"""The same updates for XLA, where a number that changes must be a tensor, or each step would compile again."""

import torch
from torch import Tensor

from lmkiln.training.optimizer import Optimizer


class TracedOptimizer(Optimizer):
    def zero_gradients(self) -> None:
        """Zeros and not None, so that the first micro-batch's graph is the same as the others'."""
        for parameter in self.parameters.values():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.zero_()
        self._end_graph()

    def gradient_norm(self) -> Tensor:
        return torch.stack([x.grad.square().sum() for x in self.parameters.values() if x.grad is not None]).sum().sqrt()

    @torch.no_grad()
    def step(self, factor: float, update: int, gradient_norm: float) -> None:
        rates, (first, second) = self._rates, self._rates.betas
        clipping = rates.clip / gradient_norm if 0 < rates.clip < gradient_norm else 1.0
        numbers = torch.tensor([factor, clipping, 1 - first**update, 1 - second**update])
        scale, clip, first_bias, second_bias = numbers.to(next(iter(self.parameters.values())).device).unbind()
        for (rows, columns), stack in self._stacks.items():
            names, _, gradients = self._having_gradients(stack)
            ahead = []
            for name, gradient in zip(names, gradients, strict=True):
                momentum = self.state[f"momentum.{name}"].lerp_(gradient * clip, 1 - rates.momentum)
                ahead.append((gradient * clip).lerp(momentum, rates.momentum))
            for name, change in zip(names, self._orthogonalise(torch.stack(ahead)), strict=True):
                parameter = self.parameters[name]
                parameter -= (
                    scale * rates.matrix_lr * (rates.weight_decay * parameter + max(1, rows / columns) ** 0.5 * change)
                )
        for group in self._groups.values():
            names, _, gradients = self._having_gradients(group.names)
            for name, gradient in zip(names, gradients, strict=True):
                momentum = self.state[f"momentum.{name}"].lerp_(gradient * clip, 1 - first)
                variance = self.state[f"variance.{name}"].lerp_((gradient * clip).square(), 1 - second)
                parameter, change = (
                    self.parameters[name],
                    momentum / first_bias / ((variance / second_bias).sqrt() + 1e-10),
                )
                parameter -= scale * group.lr * (group.weight_decay * parameter + change)
        self._end_graph()

    @staticmethod
    def _end_graph() -> None:
        import torch_xla

        torch_xla.sync()
