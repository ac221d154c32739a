import numpy as np
import pytest
import torch

from hssvd_onnx.training.soap import Soap


def descend(loss, weight, step, steps=1500):
    for done in range(steps):
        loss(weight).backward()
        step(0.02 * (1 - done / steps))


def test_without_a_basis_it_takes_adams_steps():
    """A vector is never rotated. SOAP's momentum has no bias correction, which warms it up."""
    rng, weight = np.random.default_rng(0), torch.full((5,), 2.0)
    soap, expected, momentum, power = Soap([weight], 0), np.full(5, 2.0), 0, 0
    for step, gradient in enumerate(rng.standard_normal((10, 5), np.float32), 1):
        weight.grad = torch.from_numpy(gradient)
        soap.step(0.01)
        momentum, power = 0.9 * momentum + 0.1 * gradient, 0.99 * power + 0.01 * gradient**2
        expected -= 0.01 * 2 * momentum / np.sqrt(power / (1 - 0.99**step))
    np.testing.assert_allclose(weight, expected, atol=2e-4)


@pytest.mark.parametrize("seed", range(3))
def test_it_beats_adam_where_the_curvature_is_rotated(seed):
    generator = torch.Generator().manual_seed(seed)
    left, right, start, goal = torch.randn(4, 16, 16, generator=generator)
    left, right = (torch.logspace(0, -1.5, 16)[:, None] * torch.linalg.qr(x)[0] for x in (left, right))

    def loss(weight):
        inputs, noise = torch.randn(2, 16, 16, generator=generator)
        return (left @ (weight - goal) @ right.T @ inputs + 0.01 * noise).square().sum()

    def excess(weight):
        return float((left @ (weight.detach() - goal) @ right.T).square().sum())

    ours, theirs = (start.clone().requires_grad_() for _ in range(2))
    adam = torch.optim.Adam([theirs], betas=(0.9, 0.99))

    def adam_step(rate):
        adam.param_groups[0]["lr"] = rate
        adam.step()
        adam.zero_grad()

    descend(loss, ours, Soap([ours], 1e9).step)
    descend(loss, theirs, adam_step)
    assert excess(ours) < excess(theirs) / 5
