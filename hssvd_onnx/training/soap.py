"""SOAP: Adam in the eigenbasis of each tensor's gradient covariance (Vyas et al., arXiv:2409.11321).

Chains of factors with no normalisation between them are badly conditioned, and Adam alone crawls on them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hssvd_onnx.system.threads import Mapper

_MOMENTUM, _MEMORY, _REFRESH = 0.9, 0.99, 30
_PRODUCTS = 3
"""Matrix products with a tensor's basis in each step."""


def _along(x: Tensor, axis: int, matrix: Tensor) -> Tensor:
    rows = x.movedim(axis, 0)
    return (matrix.T @ rows.reshape(len(matrix), -1)).reshape(rows.shape).movedim(0, axis)


class _State:
    def __init__(self, weight: Tensor, longest: int) -> None:
        self.momentum, self.power = torch.zeros_like(weight), torch.zeros_like(weight)
        sizes = {axis: n for axis, n in enumerate(weight.shape) if 3 < n <= longest and weight.ndim > 1}
        self.covariances = {axis: weight.new_zeros(n, n) for axis, n in sizes.items()}
        self.bases: dict[int, Tensor] = {}
        self.size = float(weight.detach().square().mean().sqrt()) or 0.01

    def rotated(self, x: Tensor, back: bool = False) -> Tensor:
        for axis, basis in self.bases.items():
            x = _along(x, axis, basis.T if back else basis)
        return x.float()

    def direction(self, gradient: Tensor, step: int) -> Tensor:
        for axis, covariance in self.covariances.items() if step % 2 else ():
            rows = gradient.movedim(axis, 0).reshape(len(covariance), -1)
            covariance.lerp_((rows @ rows.T).float(), 1 - _MEMORY**2)
        gradient = self.rotated(gradient)
        self.momentum.lerp_(gradient, 1 - _MOMENTUM)
        self.power.lerp_(gradient.square(), 1 - _MEMORY)
        spread = (self.power / (1 - _MEMORY**step)).sqrt_()
        direction = self.rotated(self.momentum / spread.add_(1e-3 * spread.mean() + 1e-20), back=True)
        if self.covariances and step % _REFRESH == 3:
            with torch.autocast(gradient.device.type, enabled=False):
                self._refresh()
        return direction

    def _refresh(self) -> None:
        """One power iteration, which keeps the directions in their order, so that `power` still describes them."""
        momentum = self.rotated(self.momentum, back=True)
        for axis, covariance in self.covariances.items():
            scaled = covariance / (covariance.trace() + 1e-30) + 1e-7 * torch.eye(len(covariance)).to(covariance)
            old = self.bases.get(axis)
            new = torch.linalg.eigh(scaled)[1].flip(1) if old is None else torch.linalg.qr(scaled @ old)[0]
            if old is None:
                self.power = _along(self.power, axis, new.square()).float()
            self.bases[axis] = new
        self.momentum = self.rotated(momentum)


class Soap:
    """Steps are a share of each tensor's RMS. Long axes keep Adam's own basis, where rotating would exceed `macs`."""

    def __init__(self, weights: Sequence[Tensor], macs: float) -> None:
        def cost(longest: int) -> int:
            return sum(_PRODUCTS * w.numel() * n for w in weights if w.ndim > 1 for n in w.shape if n <= longest)

        longest = next((n for n in (1024, 768, 512, 384, 256, 192, 128, 64) if cost(n) <= macs), 32)
        self._weights, self._states, self.steps = weights, [_State(weight, longest) for weight in weights], 0

    def step(self, rate: float, mapper: Mapper = map) -> None:
        """`mapper` runs the tensors' updates."""
        self.steps += 1

        def update(index: int) -> None:
            weight, state = self._weights[index], self._states[index]
            if weight.grad is not None:
                weight.detach().sub_(state.direction(weight.grad, self.steps), alpha=rate * state.size)
                weight.grad = None

        list(mapper(update, range(len(self._weights))))
