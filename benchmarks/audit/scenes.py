"""Dense heads, trained on generated pictures of discs, squares and a rare small spot."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
import torch
from scipy.special import softmax
from task import Rng, Run, Task, Wrapped, exported, fit, normal, worst_r2
from torch import nn
from torch.nn import functional

SIDE, STRIDE, WIDTH = 32, 4, 40
CELLS = SIDE // STRIDE
PIXELS = np.indices((SIDE, SIDE), np.float32)[::-1] + 0.5
CENTRES = STRIDE * (np.indices((CELLS, CELLS), np.float32)[::-1] + 0.5)


@dataclass(frozen=True)
class Scenes:
    images: np.ndarray
    clean: np.ndarray
    classes: np.ndarray
    depth: np.ndarray
    objects: np.ndarray
    """`[count, 3, 4]`: whether the disc, the square and the spot are there, then x, y and the radius."""


def scenes(rng: Rng, count: int, presence: Sequence[float] = (0.7, 0.7, 0.3)) -> Scenes:
    tilt = 0.15 * normal(rng, count, 3, 2)
    clean = 0.45 + np.einsum("nca,ahw->nchw", tilt, PIXELS / SIDE - 0.5) + 0.1 * normal(rng, count, 3, 1, 1)
    classes, depth = np.zeros((count, SIDE, SIDE), np.int64), np.broadcast_to(9 - PIXELS[1] / 8, (count, SIDE, SIDE))
    objects = np.zeros((count, 3, 4), np.float32)
    for index, (chance, radii) in enumerate(zip(presence, ((3, 7), (3, 6), (1.5, 2.5)), strict=True)):
        objects[:, index] = np.c_[
            rng.random(count) < chance, rng.uniform(4, SIDE - 4, (count, 2)), rng.uniform(*radii, count)
        ]
        there, x, y, radius = objects[:, index].T[..., None, None]
        across, down = np.abs(PIXELS[0] - x), np.abs(PIXELS[1] - y)
        inside = ((np.maximum(across, down) if index == 1 else np.hypot(across, down)) < radius) & (there > 0)
        colour = 0.25 + 0.55 * (np.arange(3) == index) + 0.15 * normal(rng, count, 3)
        clean = np.where(inside[:, None], colour[..., None, None], clean)
        classes, depth = np.where(inside, index + 1, classes), np.where(inside, 12 / radius, depth)
    clean = clean.clip(0, 1).astype(np.float32)
    images = (clean + 0.08 * normal(rng, *clean.shape)).clip(0, 1)
    return Scenes(images, clean, classes, depth.astype(np.float32)[:, None], objects)


def network(outputs: int, strided: bool) -> nn.Module:
    def layer(inputs: int, stride: int = 1, dilation: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(inputs, WIDTH, 3, stride, dilation, dilation, bias=False), nn.BatchNorm2d(WIDTH), nn.ReLU()]

    middle = (
        [*layer(WIDTH, 2), *layer(WIDTH, 2), *layer(WIDTH)] if strided else [*layer(WIDTH, 1, 2), *layer(WIDTH, 1, 4)]
    )
    return nn.Sequential(*layer(3), *middle, nn.Conv2d(WIDTH, outputs, 3, padding=1))


def task(
    name: str,
    trigger: str,
    metric: str,
    outputs: int,
    loss: Callable[[torch.Tensor, Scenes], torch.Tensor],
    score: Callable[[list[np.ndarray], Scenes], float],
    tail: Callable = lambda z: z,
    strided: bool = False,
    draw: Callable[[Rng, int], Scenes] = scenes,
    quick: bool = False,
) -> Task:
    def model() -> onnx.ModelProto:
        net = network(outputs, strided).to(memory_format=torch.channels_last)
        fit(
            net,
            lambda rng: loss(net(torch.from_numpy((s := scenes(rng, 16)).images)), s),
            700 if strided else 400,
            1e-2,
        )
        example = scenes(np.random.default_rng(0), 1).images
        results = tail(net(torch.from_numpy(example)))
        names = [f"y{index}" for index in range(len(results) if isinstance(results, tuple) else 1)]
        return exported(Wrapped(net.to(memory_format=torch.contiguous_format), tail), {"x": example}, names)

    def scored(run: Run, rng: Rng) -> float:
        fresh = scenes(rng, 3000)
        parts = [run({"x": batch}) for batch in np.array_split(fresh.images, 60)]
        return score([np.concatenate(output) for output in zip(*parts, strict=True)], fresh)

    return Task(name, trigger, metric, model, lambda rng: draw(rng, 300).images, scored, quick)


def worst_iou(guesses: np.ndarray, truth: np.ndarray) -> float:
    pairs = [(guesses == label, truth == label) for label in np.unique(truth)]
    return 100 * min(float((a & b).sum() / (a | b).sum()) for a, b in pairs)


def segmenter(name: str, trigger: str, weight: float, tail: Callable) -> Task:
    """`weight` is that of the rare class in training."""

    def loss(z: torch.Tensor, s: Scenes) -> torch.Tensor:
        return functional.cross_entropy(z, torch.from_numpy(s.classes), torch.tensor([1, 1, 1, weight]))

    return task(name, trigger, "worst class's IoU", 4, loss, lambda y, s: worst_iou(y[0].argmax(1), s.classes), tail)


def mask_loss(z: torch.Tensor, s: Scenes) -> torch.Tensor:
    return functional.binary_cross_entropy_with_logits(
        z[:, 0] - 4, torch.from_numpy(s.classes == 3).float(), pos_weight=torch.tensor(5.0)
    )


def heatmaps(s: Scenes) -> np.ndarray:
    there, x, y, _ = np.moveaxis(s.objects, 2, 0)[..., None, None]
    return there * np.exp(-((PIXELS[0] - x) ** 2 + (PIXELS[1] - y) ** 2) / 8)


def keypoints(outputs: list[np.ndarray], s: Scenes) -> float:
    """The share that are within two pixels."""
    found = PIXELS.reshape(2, -1).T[outputs[0].reshape(len(s.images), 3, -1).argmax(2)]
    return 100 * float((np.linalg.norm(found - s.objects[..., 1:3], axis=2) < 2)[s.objects[..., 0] > 0].mean())


def psnr(outputs: list[np.ndarray], s: Scenes) -> float:
    """A fifth of a decibel counts as a point."""
    return -50 * float(np.log10(np.square(outputs[0] - s.clean).mean()))


def detection_loss(z: torch.Tensor, s: Scenes, competing: bool) -> torch.Tensor:
    """A cell has a background's score and three classes', then a box. The cell with an object's centre finds it."""
    labels, boxes = np.zeros((len(z), CELLS, CELLS), np.int64), np.zeros((len(z), CELLS, CELLS, 4), np.float32)
    for image, index in zip(*np.nonzero(s.objects[..., 0]), strict=True):
        _, x, y, radius = s.objects[image, index]
        cell = image, int(y // STRIDE), int(x // STRIDE)
        labels[cell], boxes[cell] = index + 1, [x / STRIDE % 1 - 0.5, y / STRIDE % 1 - 0.5, *[np.log(radius / 2)] * 2]
    z, wanted = z.permute(0, 2, 3, 1), torch.from_numpy(labels)
    located = functional.smooth_l1_loss(z[wanted > 0][:, 4:], torch.from_numpy(boxes[labels > 0]), beta=0.1)
    if competing:
        return 20 * functional.cross_entropy(z[..., :4].flatten(0, 2), wanted.flatten()) + located
    each = functional.one_hot(wanted, 4)[..., 1:].float()
    return 60 * functional.binary_cross_entropy_with_logits(z[..., 1:4] - 3, each) + located


def decoded(raw: torch.Tensor) -> torch.Tensor:
    """`[batch, 4, cells]`: centres and sides, in pixels."""
    return torch.cat([raw[:, :2] * STRIDE + torch.from_numpy(CENTRES), raw[:, 2:].exp() * 4], 1).flatten(2)


def ssd(z: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    centres, sides = decoded(z[:, 4:]).transpose(1, 2).chunk(2, -1)
    corners = torch.cat([centres - sides / 2, centres + sides / 2], -1) / SIDE
    return z[:, :4].flatten(2).transpose(1, 2).softmax(-1), corners


def bare_ssd(z: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return z[:, :4].flatten(2).transpose(1, 2), ssd(z)[1]


def from_ssd(scores: np.ndarray, corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.split(SIDE * corners.swapaxes(1, 2), 2, 1)
    return scores[..., 1:].swapaxes(1, 2), np.concatenate([(low + high) / 2, high - low], 1)


def from_maps(scores: np.ndarray, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return scores.reshape(len(scores), 3, -1), decoded(torch.from_numpy(raw)).numpy()


def from_logits(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return from_maps(1 / (1 + np.exp(-z[:, :3])), z[:, 3:])


def detection_f1(read: Callable[..., tuple[np.ndarray, np.ndarray]], outputs: list[np.ndarray], s: Scenes) -> float:
    """Of the worst class. A class's best cell fires if it scores over 0.3, and is right if its box overlaps by half."""
    scores, boxes = read(*outputs)
    best = np.take_along_axis(boxes.swapaxes(1, 2), scores.argmax(2)[..., None], 1)
    centres, radii, there, fired = s.objects[..., 1:3], s.objects[..., 3:], s.objects[..., 0] > 0, scores.max(2) > 0.3
    low = np.maximum(best[..., :2] - best[..., 2:] / 2, centres - radii)
    shared = (np.minimum(best[..., :2] + best[..., 2:] / 2, centres + radii) - low).clip(0).prod(2)
    right = fired & there & (shared > (best[..., 2:].prod(2) + 4 * radii[..., 0] ** 2 - shared) / 2)
    return 200 * float((right.sum(0) / (fired.sum(0) + there.sum(0))).min())


def detectors() -> Iterator[Task]:
    def detector(name: str, trigger: str, tail: Callable, read: Callable, **more: object) -> Task:
        loss = partial(detection_loss, competing=tail in (ssd, bare_ssd))
        return task(name, trigger, "worst class's F1", 8, loss, partial(detection_f1, read), tail, True, **more)

    def joined(z: torch.Tensor) -> torch.Tensor:
        return torch.cat([decoded(z[:, 4:]), (z[:, 1:4] - 3).sigmoid().flatten(2)], 1)

    yield detector("ssd", "a softmax over anchors, beside corners", ssd, from_ssd, quick=True)
    yield detector("bare-ssd", "the same as bare logits", bare_ssd, lambda z, corners: from_ssd(softmax(z, 2), corners))
    yield detector(
        "centres", "anchor-free maps of scores and sizes", lambda z: ((z[:, 1:4] - 3).sigmoid(), z[:, 4:]), from_maps
    )
    yield detector(
        "raw-head", "logits and boxes in one map", lambda z: torch.cat([z[:, 1:4] - 3, z[:, 4:]], 1), from_logits
    )
    yield detector("decoded", "boxes joined to scores", joined, lambda y: (y[:, 4:], y[:, :4]))
    seldom = partial(scenes, presence=(0.02, 0.02, 0.01))
    yield detector("empty-scenes", "nearly all samples show nothing", ssd, from_ssd, draw=seldom)


def specks(rng: Rng, count: int, share: float) -> tuple[np.ndarray, np.ndarray]:
    """Scenes at twice the size, of which a share has one bright pixel somewhere."""
    images, is_flawed = scenes(rng, count).clean.repeat(2, 2).repeat(2, 3), rng.random(count) < share
    rows, columns = rng.integers(2, 2 * SIDE - 2, (2, count))
    images[np.arange(count), :, rows, columns] += 0.2 * is_flawed[:, None]
    return images + 0.02 * normal(rng, *images.shape), is_flawed


def inspector() -> onnx.ModelProto:
    """Its output is pooled, so it would run on a smaller picture."""
    net = nn.Sequential(network(2, strided=True), nn.AdaptiveMaxPool2d(1), nn.Flatten())

    def loss(rng: Rng) -> torch.Tensor:
        images, is_flawed = specks(rng, 16, 0.5)
        return functional.cross_entropy(net(torch.from_numpy(images)), torch.from_numpy(is_flawed).long())

    return exported(fit(net, loss, 500, 1e-2), {"x": specks(np.random.default_rng(0), 1, 1)[0]})


def specks_found(run: Run, rng: Rng) -> float:
    batches = np.array_split(specks(rng, 3000, 1)[0], 60)
    return 100 * float(np.mean([run({"x": batch})[0].argmax(1) for batch in batches]))


TASKS = [
    Task(
        "specks",
        "a flaw of one pixel in 5% of the samples",
        "flaws found",
        inspector,
        lambda rng: specks(rng, 300, 0.05)[0],
        specks_found,
    ),
    segmenter("segmentation", "a class on 0.4% of the pixels", 8.0, lambda z: z.softmax(1)),
    segmenter("faint-class", "bare logits, whose rare class wins by a hair", 1.0, lambda z: z),
    task(
        "mask",
        "a sigmoid mask on 0.4% of the pixels",
        "IoU",
        1,
        mask_loss,
        lambda y, s: worst_iou(y[0][:, 0] > 0.5, s.classes == 3),
        lambda z: (z - 4).sigmoid(),
    ),
    task(
        "keypoints",
        "heatmaps that are nearly all zero",
        "within 2 pixels",
        3,
        lambda z, s: functional.mse_loss(z, torch.from_numpy(heatmaps(s))),
        keypoints,
    ),
    task(
        "depth",
        "one map behind a ReLU",
        "R²",
        1,
        lambda z, s: functional.mse_loss(z + 6, torch.from_numpy(s.depth)),
        lambda y, s: worst_r2(y[0].reshape(-1, 1), s.depth.reshape(-1, 1)),
        lambda z: (z + 6).relu(),
    ),
    task(
        "denoiser",
        "a picture behind a sigmoid",
        "PSNR, in fifths of a dB",
        3,
        lambda z, s: functional.mse_loss(z.sigmoid(), torch.from_numpy(s.clean)),
        psnr,
        torch.sigmoid,
    ),
    *detectors(),
]
