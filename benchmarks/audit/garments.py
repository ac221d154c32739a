"""The sample classifiers of Fashion-MNIST, with right samples and with the faults that people's samples have."""

import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from task import Rng, Run, Task, normal

SAMPLES = Path(__file__).parents[2] / "samples"


def images(rng: Rng, count: int = 640) -> np.ndarray:
    return rng.permutation(np.load(SAMPLES / "calibration.npz")["images"])[:count]


def accuracy(run: Run, _: Rng) -> float:
    given, labels = runpy.run_path(str(SAMPLES / "train.py"))["split"](
        Path("/usr/share/datasets/fashion-mnist"), "t10k"
    )
    answers = np.concatenate([run({"images": batch})[0] for batch in np.split(given, 20)])
    return 100 * float(np.mean((answers.argmax(1) if answers.ndim > 1 else answers) == labels))


def with_tail(gain: float, op: str, **attributes: int) -> onnx.ModelProto:
    """The CNN with its logits scaled, which changes none of its answers, and an operator after them."""
    model = onnx.load(SAMPLES / "cnn.onnx")
    graph = model.graph
    graph.initializer.append(numpy_helper.from_array(np.array(gain, np.float32), "gain"))
    graph.node.extend(
        [helper.make_node("Mul", ["logits", "gain"], ["z"]), helper.make_node(op, ["z"], ["y"], **attributes)]
    )
    kind, shape = (onnx.TensorProto.INT64, ["batch"]) if op == "ArgMax" else (onnx.TensorProto.FLOAT, ["batch", 10])
    graph.output[0].CopyFrom(helper.make_tensor_value_info("y", kind, shape))
    return model


def clips(rng: Rng, scenes: int, frames: int) -> np.ndarray:
    """Each scene slides sideways by a fraction of a pixel a frame, under sensor noise."""
    still, steps = images(rng, scenes)[:, None], np.linspace(0, 1, frames, dtype=np.float32).reshape(-1, 1, 1, 1)
    moving = ((1 - steps) * still + steps * np.roll(still, 1, -1)).reshape(-1, 1, 28, 28)
    return moving + normal(rng, *moving.shape) / 100


def without_shoes(rng: Rng) -> np.ndarray:
    from onnxruntime import InferenceSession

    given = images(rng)
    labels = InferenceSession(SAMPLES / "cnn.onnx").run(None, {"images": given})[0].argmax(1)
    return given[~np.isin(labels, (5, 7, 9))]


def task(
    name: str,
    trigger: str,
    model: Callable[[], onnx.ModelProto],
    data: Callable[[Rng], object] = images,
    quick: bool = False,
) -> Task:
    return Task(name, trigger, "accuracy", model, data, accuracy, quick)


cnn, transformer = (partial(onnx.load, SAMPLES / f"{name}.onnx") for name in ("cnn", "transformer"))
TASKS = [
    task("cnn", "none", cnn),
    task("transformer", "none", transformer),
    task(
        "sharp",
        "a sharply confident softmax, and 200 samples",
        partial(with_tail, 4, "Softmax"),
        partial(images, count=200),
        True,
    ),
    task("timid", "a softmax that is never confident", partial(with_tail, 0.1, "Softmax")),
    task("argmax", "only the winning class comes out", partial(with_tail, 1, "ArgMax", axis=1, keepdims=0)),
    task("clips", "60 clips of 10 frames", cnn, partial(clips, scenes=60, frames=10)),
    task(
        "shuffled-clips", "15 clips of 40 frames, shuffled", cnn, lambda rng: rng.permutation(clips(rng, 15, 40)), True
    ),
    task("no-shoes", "three classes are missing from the samples", cnn, without_shoes),
    task("raw-pixels", "samples from 0 to 255", cnn, lambda rng: 255 * images(rng), True),
    task("other-mean", "samples with ImageNet's mean and deviation", cnn, lambda rng: (images(rng) - 0.45) / 0.225),
]
