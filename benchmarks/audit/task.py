"""What the audit needs of a task, and the training that all tasks share."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import torch
from torch import nn

Feed = dict[str, np.ndarray]
Run = Callable[[Feed], list[np.ndarray]]
Rng = np.random.Generator


@dataclass(frozen=True)
class Task:
    name: str
    trigger: str
    """What a gate might get wrong about it."""
    metric: str
    model: Callable[[], onnx.ModelProto]
    calibration: Callable[[Rng], object]
    score: Callable[[Run, Rng], float]
    """In points, on fresh labelled data. Higher is better."""
    quick: bool = False


def fit(network: nn.Module, loss: Callable[[Rng], torch.Tensor], steps: int, rate: float = 4e-3) -> nn.Module:
    """`loss` draws a batch of its own."""
    rng, optimizer = np.random.default_rng(0), torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(rng).backward()
        optimizer.step()
        schedule.step()
    return network.eval()


class Wrapped(nn.Module):
    """A network with the last steps that its deployed form has."""

    def __init__(self, network: nn.Module, tail: Callable[..., object]) -> None:
        super().__init__()
        self.network, self.tail = network, tail

    def forward(self, *inputs: torch.Tensor) -> object:
        return self.tail(self.network(*inputs))


def exported(
    network: nn.Module, feed: Feed, outputs: Sequence[str] = ("y",), axes: Mapping[str, Sequence[int]] | None = None
) -> onnx.ModelProto:
    """Outputs get names that say nothing. The first axis of each input is dynamic, unless `axes` gives others."""
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network.eval(),
            tuple(map(torch.from_numpy, feed.values())),
            file,
            input_names=list(feed),
            output_names=list(outputs),
            dynamic_axes={name: list(value) for name, value in (axes or dict.fromkeys(feed, (0,))).items()},
            opset_version=17,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def normal(rng: Rng, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def worst_r2(values: np.ndarray, truth: np.ndarray) -> float:
    return 100 * float((1 - np.square(values - truth).mean(0) / truth.var(0)).min())
