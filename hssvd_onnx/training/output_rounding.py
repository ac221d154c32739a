"""Taking the last rounding out of a quantized model. A score that rounds to zero has no useful loss or gradient."""

from hssvd_onnx.graph.graph import Graph


def without_output_rounding(graph: Graph) -> Graph:
    """A copy, in which each output that was rounded to one grid is left as it was before that."""
    result = graph.copy()
    for name in graph.outputs:
        last = graph.producers.get(name)
        if last and last.op == "Mul" and graph.is_constant(last.inputs[1]):  # a scale of its own
            last = graph.producers.get(last.inputs[0])
        rounding = graph.producers.get(last.inputs[0]) if last and last.op == "DequantizeLinear" else None
        if not (last and rounding and rounding.op == "QuantizeLinear"):
            continue
        after, before = (graph.constant(node.inputs[1]) for node in (last, rounding))
        if after is not None and before is not None and after.size == before.size == 1:
            result.emit("Mul", [rounding.inputs[0], after / before], f"{name}/unrounded", last.output)
    result.prune()
    return result
