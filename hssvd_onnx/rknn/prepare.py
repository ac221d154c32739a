"""A model as the toolkit takes it: static shapes, opset 12 to 19, and only operators that it knows."""

import copy
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import inliner, version_converter

from hssvd_onnx.analysis.detection_heads import last_layers
from hssvd_onnx.analysis.outputs import sources
from hssvd_onnx.analysis.quantized import DYNAMIC
from hssvd_onnx.arrays import Feed
from hssvd_onnx.errors import ModelError, one_line
from hssvd_onnx.graph.branches import along, conditionals
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.operators import SQUASHING
from hssvd_onnx.graph.runtime import describe
from hssvd_onnx.graph.trace import Trace
from hssvd_onnx.rknn.resize import pin_nearest_resizes

_OPSETS = 12, 19
_IR_VERSION = 9
_UNSUPPORTED = {"Loop", "Scan", "RNN", "Einsum", "NonMaxSuppression", "NonZero"}


def check_operators(graph: Graph, trace: Trace) -> None:
    local = {f"{function.domain}.{function.name}" for function in graph.shell.functions}
    for node in graph.nodes:
        if node.op in DYNAMIC:
            raise ModelError(
                f"the model is dynamically quantized, at the node {node.name!r}, and an NPU needs fixed scales: "
                "export the original float model, with --calib"
            )
        on_data = node.op == "If" and node.inputs[0] in trace.live
        if trace.live.intersection(node.reads) and (
            node.op in _UNSUPPORTED or on_data or ("." in node.op and node.op not in local)
        ):
            what = "an If that depends on the data" if on_data else node.op
            advice = "decide it with --fix, or " if on_data else ""
            raise ModelError(
                f"the RKNN toolkit can't run {what}, at the node {node.name!r}: {advice}cut before it with --outputs"
            )


def static_model(graph: Graph, trace: Trace, channels_last: Sequence[str]) -> onnx.ModelProto:
    """`channels_last` image inputs become NCHW, which is how the toolkit finds the channels of `--mean` and `--std`."""
    import onnx_graphsurgeon as gs

    graph = along(graph, {x.inputs[0]: bool(trace.values[x.inputs[0]].item()) for x in conditionals(graph)})
    _expand_gelu(graph, trace)
    pin_nearest_resizes(graph, trace)
    for node in graph.nodes:
        # The toolkit needs these defaults spelled out, and the names are how we find our nodes in its graph.
        defaults = {"axis": -1, "epsilon": 1e-5} if node.op == "LayerNormalization" else {}
        named = node.edited(
            None, None, "", **{key: value for key, value in defaults.items() if key not in node.attributes}
        )
        named.proto.name = node.name
        graph.add(named)
    feed = dict(trace.feed)
    for name in channels_last:
        inner, feed[name] = graph.fresh(f"{name}_nhwc"), feed[name].transpose(0, 3, 1, 2)
        graph.rewire(graph.readers(name), name, inner)
        graph.emit("Transpose", [name], "to_nhwc", inner, perm=[0, 2, 3, 1])
    model = graph.to_model()
    outputs: Feed = {name: np.empty(trace.shapes[name], trace.dtypes[name]) for name in graph.outputs}
    for field, values in (("input", feed), ("output", outputs), ("value_info", {})):
        model.graph.ClearField(field)
        getattr(model.graph, field).extend(describe(name, [value]) for name, value in values.items())
    model = inliner.inline_local_functions(model) if model.functions else model
    # This copy only goes to the compiler, so the metadata that graphsurgeon drops isn't missed.
    with gs.logger.G_LOGGER.suppress():
        folded = gs.import_onnx(onnx.shape_inference.infer_shapes(model, data_prop=True)).fold_constants(
            partitioning=None
        )
        model = gs.export_onnx(folded.cleanup().toposort(), do_type_check=False)
    model.ir_version = _IR_VERSION
    wanted = int(np.clip(graph.opset, *_OPSETS))
    return model if wanted == graph.opset else _converted(model, wanted)


def _converted(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    for node in model.graph.node:
        if not onnx.defs.has(node.op_type, opset, node.domain):
            raise ModelError(
                f"the RKNN toolkit takes opsets 12 to 19, which lack {node.op_type}, at the node {node.name!r}"
            )
    try:
        return version_converter.convert_version(copy.deepcopy(model), opset)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise ModelError(f"can't convert the model to opset {opset} for the RKNN toolkit: {one_line(error)}") from error


def _expand_gelu(graph: Graph, trace: Trace) -> None:
    """Gelu came in opset 20. The toolkit fuses the older spelling into its convolutions."""
    for node in graph.nodes:
        if node.op != "Gelu":
            continue
        x, dtype = node.inputs[0], trace.dtypes[node.output]

        def op(name: str, *inputs: str | float, stem: str = node.name, dtype: np.dtype[np.generic] = dtype) -> str:
            return graph.emit(name, [v if isinstance(v, str) else np.array(v, dtype) for v in inputs], f"{stem}/{name}")

        if node.attributes.get("approximate") == "tanh":
            gate = op("Tanh", op("Mul", op("Add", x, op("Mul", op("Pow", x, 3), 0.044715)), np.sqrt(2 / np.pi)))
        else:
            gate = op("Erf", op("Div", x, np.sqrt(2)))
        graph.emit("Mul", [op("Mul", x, op("Add", gate, 1)), np.array(0.5, dtype)], node.name, node.output)


def _is_decoded(graph: Graph, trace: Trace, name: str) -> bool:
    """Whether an output joins probabilities to other things, as a detector's does."""
    makers = sources(graph, name)
    tail = graph.upstream([name], {node.output for node in makers})
    is_joined = len(trace.shapes[name]) == 3 and any(node.op == "Concat" for node in tail)
    return is_joined and any(node.op in SQUASHING for node in makers)


def decoding_tails(graph: Graph, trace: Trace) -> list[list[str]]:
    """The spans, from a last layer to a decoded output, that must stay in float16.

    One int8 scale for both pixel coordinates and probabilities would round every score to zero.
    """
    layers, outputs = last_layers(graph), [name for name in graph.outputs if _is_decoded(graph, trace, name)]
    return [[layer.output, name] for name in outputs for layer in layers if layer.nodes[0] in graph.upstream([name])]
