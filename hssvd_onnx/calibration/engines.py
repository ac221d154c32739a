"""Choosing how a graph is differentiated: as it is, as a copy for one shape of sample, or in PyTorch."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from importlib.util import find_spec

import numpy as np

from hssvd_onnx.arrays import Feed, Shape, is_float
from hssvd_onnx.calibration.gradients import Gradients
from hssvd_onnx.errors import ModelError
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.graph.trace import trace
from hssvd_onnx.system.logs import Tolerating

_log = logging.getLogger(__name__)

_LEAST_GRADIENTS, _EXAMPLES = 16, 4

Engine = Callable[[Feed, Feed], Feed]
"""From one sample's tensors and a cotangent for each output, to the gradient of `Σ output · cotangent` at each."""


def differentiate(
    graph: Graph,
    tensors: Sequence[str],
    outputs: Sequence[str],
    samples: Sequence[Feed],
    forward: Session,
    provider: str,
) -> Engine:
    """The fastest engine that takes the graph. `forward` gives the tensors and the outputs."""

    def run(indices: Sequence[int]) -> list[Feed]:
        return [samples[index] | forward(samples[index]) for index in sorted(set(indices))]

    shapes = [_shapes(graph, feed) for feed in samples]
    examples = run([*range(min(len(samples), _EXAMPLES)), *np.argmin(shapes, 0), *np.argmax(shapes, 0)])
    if not (seeded := [name for name in outputs if is_float(examples[0][name])]):
        raise ModelError("no output is a tensor of floats")
    try:
        return Gradients(graph, tensors, seeded, examples, provider)
    except ModelError as error:
        _log.info("one reverse graph can't serve all samples: %s", failure := str(error))
    ((commonest, count),) = Counter(shapes).most_common(1)
    if count >= min(_LEAST_GRADIENTS, len(samples)):
        with Tolerating(_log, "nor can one serve the commonest shape", ModelError):
            alike = run([index for index, shape in enumerate(shapes) if shape == commonest][:_EXAMPLES])
            static = Gradients(_static_copy(graph, alike), tensors, seeded, alike, provider)
            return lambda values, seeds: static(values, seeds) if _shapes(graph, values) == commonest else {}
    if find_spec("torch") is None:
        raise ModelError(f"{failure} (with PyTorch installed, there is another way)")
    from hssvd_onnx.interpreter.gradients import InterpretedGradients  # PyTorch is optional, and slow to import

    return InterpretedGradients(graph, tensors, seeded, examples[0])


def _shapes(graph: Graph, feed: Feed) -> Shape:
    return tuple(size for value in graph.inputs for size in feed[value.name].shape)


def _static_copy(graph: Graph, examples: Sequence[Feed]) -> Graph:
    """Whatever is computed from shapes alone, such as the bounds of a Slice, becomes a constant."""
    live = trace(graph, {value.name: examples[0][value.name] for value in graph.inputs}).live
    reads = (name for node in graph.nodes if node.output in live for name in node.reads)
    names = [name for name in reads if name not in live and not graph.is_constant(name)]
    first, *others = map(Session(graph, names) if names else lambda _: Feed(), examples)
    if not all(np.array_equal(first[name], other[name]) for other in others for name in first):
        raise ModelError("some shapes depend on the inputs' values")
    static = graph.copy()
    for node in {graph.producers[name] for name in first}:
        static.remove(node)
    static.tensors.update(first)
    return static
