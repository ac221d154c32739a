"""Running a streaming model over a whole sequence in one call, by wrapping it in a `Loop`."""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.runtime import Session

_OUTER = "sequence/"


class SequenceSession(Session):
    """It takes the first states, and every other input with a first axis of steps. Its results have that axis too."""

    def __init__(self, graph: Graph, wanted: Sequence[str], states: Mapping[str, str]) -> None:
        self._states, self._recorded = states, list(dict.fromkeys(wanted))
        super().__init__(graph, [*wanted, *states, *states.values()])

    def _wrapped(self, step: ModelProto) -> ModelProto:
        inputs = {value.name: value for value in step.graph.input}
        sliced = [name for name in inputs if name not in self._states.values()]
        returned = [f"{_OUTER}returned/{index}" for index in range(1 + len(self._states) + len(self._recorded))]
        counter, going = f"{_OUTER}counter", f"{_OUTER}going"
        results = zip([going, *self._states, *self._recorded], returned, strict=True)
        body = helper.make_graph(
            [
                *(helper.make_node("Gather", [f"{_OUTER}in/{name}", counter], [name]) for name in sliced),
                *step.graph.node,
                *(helper.make_node("Identity", [name], [result]) for name, result in results),
            ],
            "step",
            [
                helper.make_tensor_value_info(counter, TensorProto.INT64, []),
                helper.make_tensor_value_info(going, TensorProto.BOOL, []),
                *(inputs[name] for name in self._states.values()),
            ],
            [ValueInfoProto(name=name) for name in returned],
        )
        self.wanted = [f"{_OUTER}out/{name}" for name in self._recorded]
        finals = [f"{_OUTER}last/{name}" for name in self._states]
        firsts = [f"{_OUTER}in/{name}" for name in self._states.values()]
        for field in ("node", "input", "output"):
            step.graph.ClearField(field)
        step.graph.node.append(
            helper.make_node("Loop", [f"{_OUTER}steps", "", *firsts], finals + self.wanted, body=body)
        )
        step.graph.input.append(helper.make_tensor_value_info(f"{_OUTER}steps", TensorProto.INT64, []))
        for name, value in inputs.items():
            step.graph.input.append(
                helper.make_tensor_value_info(f"{_OUTER}in/{name}", value.type.tensor_type.elem_type, None)
            )
        step.graph.output.extend(ValueInfoProto(name=name) for name in self.wanted)
        return step

    def __call__(self, feed: Mapping[str, Array]) -> Feed:
        steps = next(len(value) for name, value in feed.items() if name not in self._states.values())
        results = super().__call__(
            {f"{_OUTER}in/{x}": v for x, v in feed.items()} | {f"{_OUTER}steps": np.array(steps)}
        )
        return dict(zip(self._recorded, results.values(), strict=True))


def joined(steps: Array) -> Array:
    """A tensor's values at every step, as if the steps were the samples of one batch."""
    return steps.reshape(-1, *steps.shape[2:]) if steps.ndim > 2 else steps
