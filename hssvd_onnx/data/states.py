"""Finding a streaming model's states: the inputs that are fed from its own outputs."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from onnx import ValueInfoProto

from hssvd_onnx.analysis.layers import find_layers
from hssvd_onnx.analysis.movement import origins
from hssvd_onnx.analysis.steps import find_steps
from hssvd_onnx.data.images import channel_axis
from hssvd_onnx.errors import DataError, UsageError
from hssvd_onnx.graph.graph import Graph, declared_shape, element_type
from hssvd_onnx.graph.operators import RECURRENT

_DECORATION = re.compile(r"output|input|initial|updated|new|next|prev|last|init|out|in|[\W_]", re.IGNORECASE)


def check_states(graph: Graph, given: Mapping[str, str]) -> None:
    inputs = {value.name: value for value in graph.inputs}
    outputs = {value.name: value for value in graph.shell.graph.output}
    for output, name in given.items():
        if output not in outputs or name not in inputs:
            raise UsageError(f"--state {output}={name} must name one of {list(outputs)}, then one of {list(inputs)}")
        if not _alike(outputs[output], inputs[name]):
            raise UsageError(f"--state {output}={name} joins tensors of different shapes or types")


def named_states(graph: Graph) -> dict[str, str]:
    """The input that each output would be fed back to, going by names and shapes alone."""
    found = {
        output: name
        for name, outputs in _matches(graph).items()
        for output in outputs
        if _stem(output) and _stem(output) == _stem(name)
    }
    return found if len(set(found.values())) == len(found) < len(graph.inputs) else {}


def likeliest_input(graph: Graph, given: Mapping[str, str]) -> list[str]:
    """The inputs that arrays with no names are for. If it isn't known which those are, that is all of them."""
    inputs = {value.name: declared_shape(value) for value in graph.inputs if value.name not in given.values()}
    if given or (named := named_states(graph)):
        return [name for name in inputs if given or name not in named.values()]
    matches, first = _matches(graph), next(iter(inputs), "")
    unmatched = [name for name in inputs if not matches[name] or channel_axis(inputs[name])]
    return unmatched or ([first] if list(inputs.values()).count(inputs.get(first)) == 1 else list(inputs))


def find_states(graph: Graph, given: Mapping[str, str], present: Collection[str]) -> dict[str, str]:
    """The input that each state output is fed back to, for data that has only the inputs `present`.

    An input that the data lacks is a state if one output matches it. Between several, the cells or the names decide.
    """
    shapes, named = {value.name: declared_shape(value) for value in graph.inputs}, named_states(graph)
    images = [shapes[name] for name in shapes if name in present and channel_axis(shapes[name])]
    options = {
        name: outputs
        for name, outputs in _matches(graph).items()
        if outputs
        and name not in (*present, *given.values())
        and (shapes[name] not in images or name in named.values())
    }
    if not options or set(present).isdisjoint(shapes):
        return dict(given)
    found, joined = dict(given), set(_joined_by_cells(graph))
    while options:
        free = {(output, name) for name, outputs in options.items() for output in outputs if output not in found}
        if not (pairs := _unrivalled(free & joined) or _unrivalled(free & set(named.items())) or _unrivalled(free)):
            name = next(iter(options))
            raise DataError(
                f"the data has no array for the input {name!r}: if it is a state, say which of {options[name]} "
                "is fed back to it, with --state OUT=IN"
            )
        found |= pairs
        options = {name: outputs for name, outputs in options.items() if name not in pairs.values()}
    return found


def _unrivalled(pairs: set[tuple[str, str]]) -> dict[str, str]:
    """The pairs that an input has no other of, as long as no two of those share their output."""
    inputs = Counter(name for _, name in pairs)
    single = sorted(pair for pair in pairs if inputs[pair[1]] == 1)
    outputs = Counter(output for output, _ in single)
    return {output: name for output, name in single if outputs[output] == 1}


def _matches(graph: Graph) -> dict[str, list[str]]:
    """For each input, the outputs of its type and shape."""
    return {x.name: [y.name for y in graph.shell.graph.output if _alike(y, x)] for x in graph.inputs}


def _joined_by_cells(graph: Graph) -> Iterator[tuple[str, str]]:
    """The outputs that hold what a cell has written, each with the inputs that the same cell reads that from."""
    pairs = [
        (written, node.input(place))
        for node in graph.nodes
        if node.op in RECURRENT
        for place, written in enumerate(node.outputs[1:], 5)
    ]
    for step in find_steps(graph, find_layers(graph)[0], {}):
        pairs += [step.memory[::-1], *((step.hidden, source) for source in step.sources if step.op == "LSTM")]
    for output in graph.outputs:
        sources = origins(graph, output)
        yield from ((output, name) for written, read in pairs if written in sources for name in origins(graph, read))


def _stem(name: str) -> str:
    return re.sub(r"(?<=\D)[n0]$", "", _DECORATION.sub("", name).lower())


def _alike(output: ValueInfoProto, value: ValueInfoProto) -> bool:
    written, read = declared_shape(output), declared_shape(value)
    if not output.type.HasField("tensor_type") or read is None or element_type(output) != element_type(value):
        return False
    sizes = zip(written or read, read, strict=False)
    return len(written or read) == len(read) and all(a == b or str in (type(a), type(b)) for a, b in sizes)
