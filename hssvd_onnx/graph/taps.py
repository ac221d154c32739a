"""A zero is added to each tensor of interest, so that a gradient can be taken at that zero."""

from collections.abc import Sequence

from hssvd_onnx.graph.graph import Graph


def with_taps(graph: Graph, tensors: Sequence[str]) -> tuple[Graph, dict[str, str]]:
    """A copy, and for each tensor the zero that must be fed. An input stands for itself."""
    tapped = graph.copy()
    taps = {name: tapped.fresh("tap") if name in graph.producers else name for name in tensors}
    for name, tap in taps.items():
        if name != tap:
            node, inner = tapped.producers[name], tapped.fresh("untapped")
            tapped.add(node.edited(outputs=[inner if output == name else output for output in node.outputs]))
            tapped.emit("Add", [inner, tap], "tapped", name)
    return tapped, taps
