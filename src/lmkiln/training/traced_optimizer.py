"""The same updates for XLA, where a number that changes must be a tensor, or each step would compile again."""

import torch
from torch import Tensor

from lmkiln.training.optimizer import ADAM_EPSILON, Optimizer


class TracedOptimizer(Optimizer):
    """Writes Muon and AdamW out in plain tensor operations, which XLA fuses."""

    def zero_gradients(self) -> None:
        """Sets zeros and not None, so that the first micro-batch's graph is the same as the others'."""
        for parameter in self.parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            else:
                parameter.grad.zero_()
        self._end_graph()

    def gradient_norm(self) -> Tensor:
        squares = [x.grad.square().sum() for x in self.parameters.values() if x.grad is not None]
        return torch.stack(squares).sum().sqrt()

    @torch.no_grad()
    def step(self, factor: float, update: int, gradient_norm: float) -> None:
        rates = self._rates
        beta1, beta2 = rates.betas
        clipping = rates.clip / gradient_norm if 0 < rates.clip < gradient_norm else 1.0
        numbers = torch.tensor([factor, clipping, 1 - beta1**update, 1 - beta2**update])
        device = next(iter(self.parameters.values())).device
        scale, clip, correction1, correction2 = numbers.to(device).unbind()

        for (rows, columns), stack in self._stacks.items():
            names, _, gradients = self._having_gradients(stack)
            ahead = []
            for name, gradient in zip(names, gradients, strict=True):
                momentum = self.state[f"momentum.{name}"].lerp_(gradient * clip, 1 - rates.momentum)
                ahead.append((gradient * clip).lerp(momentum, rates.momentum))
            shape_scale = max(1, rows / columns) ** 0.5
            for name, change in zip(names, self._orthogonalise(torch.stack(ahead)), strict=True):
                parameter = self.parameters[name]
                parameter -= scale * rates.matrix_lr * (rates.weight_decay * parameter + shape_scale * change)

        for group in self._groups.values():
            names, _, gradients = self._having_gradients(group.names)
            for name, gradient in zip(names, gradients, strict=True):
                momentum = self.state[f"momentum.{name}"].lerp_(gradient * clip, 1 - beta1)
                variance = self.state[f"variance.{name}"].lerp_((gradient * clip).square(), 1 - beta2)
                change = momentum / correction1 / ((variance / correction2).sqrt() + ADAM_EPSILON)
                parameter = self.parameters[name]
                parameter -= scale * group.lr * (group.weight_decay * parameter + change)
        self._end_graph()

    @staticmethod
    def _end_graph() -> None:
        import torch_xla

        torch_xla.sync()
