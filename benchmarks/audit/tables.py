"""Models of tables and sequences, trained on data that is generated along with its true answers."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
import torch
from task import Feed, Rng, Run, Task, Wrapped, exported, fit, normal, worst_r2
from torch import nn
from torch.nn import functional

FEATURES, WIDTH, TOKENS = 20, 256, 24
_fixed = np.random.default_rng(0)
MIXING, TAGS = normal(_fixed, FEATURES, 24) / FEATURES**0.5, normal(_fixed, 24, 7)
SCALES = np.geomspace(1000, 0.01, 24, dtype=np.float32)


def hidden(x: np.ndarray) -> np.ndarray:
    return np.tanh(1.5 * x @ MIXING)


def danger(x: np.ndarray) -> np.ndarray:
    return np.abs(x @ MIXING[:, :6]).sum(1)


def threshold(rate: float) -> float:
    return float(np.quantile(danger(normal(np.random.default_rng(1), 200_000, FEATURES)), 1 - rate))


def rows(rng: Rng, count: int) -> np.ndarray:
    return normal(rng, count, FEATURES)


def mlp(
    outputs: int, loss: Callable[[torch.Tensor, np.ndarray], torch.Tensor], tail: Callable, spread: float = 1
) -> onnx.ModelProto:
    network = nn.Sequential(
        nn.Linear(FEATURES, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, outputs)
    )
    fit(network, lambda rng: loss(network(torch.from_numpy(x := spread * rows(rng, 256))), x), 1500)
    return exported(Wrapped(network, tail), {"x": rows(_fixed, 1)})


def alarm(
    name: str, trigger: str, rate: float, samples: int, outputs: int, tail: Callable, quick: bool = False
) -> Task:
    def loss(z: torch.Tensor, x: np.ndarray) -> torch.Tensor:
        odds = z[:, 0] if outputs == 1 else z[:, 1] - z[:, 0]
        return functional.binary_cross_entropy_with_logits(odds, torch.from_numpy(danger(x) > level).float())

    def f1(run: Run, rng: Rng) -> float:
        x = rows(rng, 200_000)
        (y,), truth = run({"x": x}), danger(x) > level
        fired = y[:, 0] > 0.5 if outputs == 1 else y.argmax(1) == 1
        return 200 * float((fired & truth).sum() / (fired.sum() + truth.sum()))

    level = threshold(rate)
    return Task(name, trigger, "F1", partial(mlp, outputs, loss, tail, 1.3), partial(rows, count=samples), f1, quick)


def regression(name: str, trigger: str, tail: Callable, undo: Callable, columns: int, quick: bool = False) -> Task:
    def loss(z: torch.Tensor, x: np.ndarray) -> torch.Tensor:
        return functional.mse_loss(z, torch.from_numpy(hidden(x)[:, :columns]))

    def score(run: Run, rng: Rng) -> float:
        x = rows(rng, 20_000)
        return worst_r2(undo(run({"x": x})[0]), hidden(x)[:, :columns])

    return Task(name, trigger, "worst R²", partial(mlp, columns, loss, tail), partial(rows, count=800), score, quick)


def memorised(rng: Rng) -> np.ndarray:
    """The small training set of `learner`."""
    return rows(np.random.default_rng(7), 1000)


def learner() -> onnx.ModelProto:
    network = nn.Sequential(
        nn.Linear(FEATURES, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 2)
    )
    x = memorised(_fixed)
    labels = torch.from_numpy(hidden(x) @ TAGS[:, 0] > 0).long()
    fit(network, lambda _: functional.cross_entropy(network(torch.from_numpy(x)), labels), 300)
    return exported(network, {"x": x[:1]})


def learning(run: Run, rng: Rng) -> float:
    x = rows(rng, 50_000)
    return 100 * float((run({"x": x})[0].argmax(1) == (hidden(x) @ TAGS[:, 0] > 0)).mean())


def embedder() -> onnx.ModelProto:
    def loss(z: torch.Tensor, x: np.ndarray) -> torch.Tensor:
        wanted = functional.normalize(torch.from_numpy(hidden(x)))
        return functional.mse_loss(functional.normalize(z) @ functional.normalize(z).T, wanted @ wanted.T)

    return mlp(64, loss, lambda z: z)


def retrieval(run: Run, rng: Rng) -> float:
    """How often a noisy copy finds its own row among a thousand."""
    hits = []
    for x in np.split(rows(rng, 10_000), 10):
        keys, queries = (run({"x": given})[0] for given in (x, x + 0.6 * rows(rng, len(x))))
        hits.append((queries @ (keys / np.linalg.norm(keys, axis=1, keepdims=True)).T).argmax(1) == np.arange(len(x)))
    return 100 * float(np.mean(hits))


def sentences(rng: Rng, count: int) -> tuple[Feed, np.ndarray, np.ndarray]:
    """Mostly padding, behind a mask that is added to the scores. A tag depends on its token and on the sentence."""
    real = np.arange(TOKENS) < rng.integers(3, 10, (count, 1))
    x = normal(rng, count, TOKENS, FEATURES) * real[..., None]
    tags = (hidden(x + x.sum(1, keepdims=True) / real.sum(1)[:, None, None].astype(np.float32)) @ TAGS).argmax(2)
    return {"x": x, "bias": np.where(real, 0, -1e4).astype(np.float32)[:, None, None]}, tags, real


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.qkv = nn.Linear(FEATURES, 64), nn.Linear(64, 3 * 64)
        self.tag = nn.Sequential(
            nn.Linear(64, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH // 2), nn.ReLU(), nn.Linear(WIDTH // 2, 7)
        )

    def forward(self, x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        x = self.embed(x)
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        return self.tag(x + ((q @ k.transpose(2, 3) / 8 + bias).softmax(-1) @ v)[:, 0]).softmax(-1)


def tagger() -> onnx.ModelProto:
    def loss(rng: Rng) -> torch.Tensor:
        feed, tags, real = sentences(rng, 48)
        odds = network(*map(torch.from_numpy, feed.values()))[real]
        return functional.nll_loss((odds + 1e-9).log(), torch.from_numpy(tags[real]))

    network = Tagger()
    return exported(fit(network, loss, 800), sentences(_fixed, 1)[0])


def tagging(run: Run, rng: Rng) -> float:
    feed, tags, real = sentences(rng, 4000)
    return 100 * float((run(feed)[0].argmax(2) == tags)[real].mean())


def signals(rng: Rng, count: int) -> tuple[np.ndarray, np.ndarray]:
    """`[steps, count, features]`, and a leaky sum that only a model with memory can follow."""
    x, total = normal(rng, 30, count, FEATURES), np.zeros((count, FEATURES), np.float32)
    return x, np.stack([hidden(total := 0.8 * total + 0.4 * step)[:, :3] for step in x])


class Follower(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.GRU(FEATURES, 48)
        self.head = nn.Sequential(
            nn.Linear(48, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 3)
        )

    def forward(self, x: torch.Tensor, state: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        steps, state = self.cell(x, state)
        return self.head(steps), state


def follower(streaming: bool) -> onnx.ModelProto:
    def loss(rng: Rng) -> torch.Tensor:
        x, y = map(torch.from_numpy, signals(rng, 16))
        return functional.mse_loss(network(x)[0], y)

    network, x = Follower(), signals(_fixed, 1)[0]
    fit(network, loss, 500)
    if streaming:
        return exported(network, {"x": x[:1], "h": np.zeros((1, 1, 48), np.float32)}, ("y", "hn"), {"x": [1], "h": [1]})
    return exported(Wrapped(network, lambda pair: pair[0]), {"x": x}, axes={"x": [0, 1]})


def following(streaming: bool, run: Run, rng: Rng) -> float:
    (x, truth), state, steps = signals(rng, 500), np.zeros((1, 500, 48), np.float32), []
    for step in x if streaming else ():
        y, state = run({"x": step[None], "h": state})
        steps.append(y)
    return worst_r2(np.reshape(steps or run({"x": x})[0], (-1, 3)), truth.reshape(-1, 3))


def sequences(rng: Rng) -> np.ndarray:
    return signals(rng, 200)[0].swapaxes(0, 1)


TASKS = [
    alarm("alarm", "a sigmoid that fires on 1% of 600 samples", 0.01, 600, 1, torch.sigmoid, quick=True),
    alarm("two-logits", "a class with 3% of 1,200 samples, as bare logits", 0.03, 1200, 2, lambda z: z),
    alarm("screening", "a softmax class with 12% of 1,200 samples", 0.12, 1200, 2, lambda z: z.softmax(1)),
    regression(
        "scales",
        "24 columns of very different scales behind a ReLU",
        lambda z: torch.relu((z + 3) * torch.from_numpy(SCALES)),
        lambda y: y / SCALES - 3,
        24,
    ),
    regression(
        "coordinates",
        "a regression behind a sigmoid",
        lambda z: torch.sigmoid(z / 2),
        lambda y: 2 * np.log(y / (1 - y)),
        4,
        True,
    ),
    Task("memorised", "the samples are those that it was trained on", "accuracy", learner, memorised, learning),
    Task("embedding", "64 bare columns", "recall at 1", embedder, partial(rows, count=800), retrieval),
    Task(
        "tagger",
        "three quarters padding, behind an additive mask",
        "accuracy",
        tagger,
        lambda rng: sentences(rng, 500)[0],
        tagging,
        True,
    ),
    Task(
        "time-major",
        "the first axis counts steps",
        "worst R²",
        partial(follower, False),
        sequences,
        partial(following, False),
    ),
    Task(
        "stream",
        "a state is fed back",
        "worst R²",
        partial(follower, True),
        lambda rng: {"x": sequences(rng)[:, :, None, None]},
        partial(following, True),
    ),
]
