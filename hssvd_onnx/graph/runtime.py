"""Running a graph, or any slice of it, on onnxruntime."""

import logging
import threading
import warnings
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.errors import ModelError, UsageError, one_line, one_of
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.noise import RANDOM, fixed_noise
from hssvd_onnx.system.memory import release

_log = logging.getLogger(__name__)

_PROVIDERS = {"cpu": ["CPUExecutionProvider"], "cuda": ["CUDAExecutionProvider", "CPUExecutionProvider"]}
_INLINE_BYTES = 4096  # shape inference reads small constants, so they stay in the proto

ort.disable_telemetry_events()  # for a program that imported onnxruntime before us


class Session:
    """Computes the tensors `wanted` from the graph's inputs and from `given`, one sample a call, on one thread.

    Cores are kept busy by `parallel`, across samples, so no code has to know which axis is the batch.
    """

    def __init__(
        self,
        graph: Graph,
        wanted: Sequence[str] | None = None,
        given: Mapping[str, onnx.ValueInfoProto] | None = None,
        optimize: bool = True,
        provider: str = "cpu",
        as_saved: bool = False,
    ) -> None:
        """`as_saved` keeps the weights that the file also lists as inputs open to be fed, which stops their folding."""
        self.wanted = list(dict.fromkeys(graph.outputs if wanted is None else wanted))
        model, large = extract(graph, self.wanted, given or {})
        model = self._wrapped(model)
        self.inputs = [value.name for value in model.graph.input]
        if as_saved:
            stored = {tensor.name for tensor in model.graph.initializer}
            model.graph.input.extend(value for value in graph.defaults if value.name in stored)
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.enable_cpu_mem_arena = False  # an arena grows to hold every output that the caller keeps
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._weights = [ort.OrtValue.ortvalue_from_numpy(value) for value in large.values()]
        if large:
            options.add_external_initializers(list(large), self._weights)
        self._open = partial(ort.InferenceSession, model.SerializeToString(), options, _PROVIDERS[provider])
        self._opening = threading.Lock()
        release()
        try:
            self._session = self._open()
        except Exception as error:  # onnxruntime's errors have no common base
            raise ModelError(f"onnxruntime can't load the model{_cause(graph, error)}: {one_line(error)}") from error

    def _wrapped(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """The model to run, given the slice."""
        return model

    @classmethod
    def of_node(cls, graph: Graph, node: Node, feed: Feed) -> "Session":
        """One node, on values of any shape and of the types in `feed`."""
        given = {name: describe(name, [value]) for name, value in feed.items()}
        for value in given.values():
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
        return cls(graph, list(filter(None, node.outputs)), given)

    def rest(self) -> None:
        """Free its copy of the weights until it is next called."""
        self._session = None

    def __call__(self, feed: Mapping[str, Array]) -> Feed:
        with self._opening:
            self._session = self._session or self._open()
        try:
            values = self._session.run(self.wanted, {name: feed[name] for name in self.inputs})
        except Exception as error:
            raise ModelError(f"onnxruntime can't run the model on this input: {one_line(error)}") from error
        return dict(zip(self.wanted, values, strict=True))


def _cause(graph: Graph, error: Exception) -> str:
    if "not a registered function/op" in str(error):
        return ", which has a custom operator"
    has_bfloat16 = any(value.dtype.name == "bfloat16" for value in graph.tensors.values())
    return ", which computes in bfloat16 (export it in float32 or float16)" if has_bfloat16 else ""


def check_provider(provider: str) -> None:
    one_of("--provider", provider, _PROVIDERS)
    if _PROVIDERS[provider][0] not in ort.get_available_providers():
        raise UsageError(f"--provider {provider} needs onnxruntime-gpu in place of onnxruntime")
    if provider != "cpu" and not _starts(_PROVIDERS[provider]):
        raise UsageError("onnxruntime can't start CUDA here: check the GPU and its driver, or use --provider cpu")


def _starts(providers: list[str]) -> bool:
    """onnxruntime lists the providers that it was built with, and quietly takes the CPU where one can't start."""
    text = '<ir_version: 8, opset_import: ["": 17]> probe (float[1] x) => (float[1] y) { y = Neg(x) }'
    options = ort.SessionOptions()
    options.log_severity_level = 4
    try:
        with warnings.catch_warnings(), redirect_stdout(None):
            warnings.simplefilter("ignore")
            session = ort.InferenceSession(onnx.parser.parse_model(text).SerializeToString(), options, providers)
    except Exception as error:  # onnxruntime's errors have no common base
        _log.info("%s can't start: %s", providers[0], one_line(error))
        return False
    return providers[0] in session.get_providers()


def extract(
    graph: Graph, wanted: Sequence[str], given: Mapping[str, onnx.ValueInfoProto]
) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """The slice as a model with no declared shapes, and apart from it the large weights, which it marks external."""
    nodes = graph.upstream(wanted, given)
    written = {name for node in nodes for name in node.outputs}
    # A node with several outputs may have to run again although one of them is given.
    reads = [
        name for name in dict.fromkeys([*(n for node in nodes for n in node.reads), *wanted]) if name not in written
    ]
    sources = {value.name: value for value in graph.inputs} | dict(given)
    shell = graph.shell
    model = onnx.ModelProto(ir_version=max(shell.ir_version, 4), opset_import=shell.opset_import)
    model.functions.extend(shell.functions)
    model.graph.name = "slice"
    for node in nodes:
        model.graph.node.extend(fixed_noise(node) if node.op in RANDOM and graph.opset >= 10 else [node.proto])
    model.graph.input.extend(sources[name] for name in reads if name in sources)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted)
    model.graph.sparse_initializer.extend(shell.graph.sparse_initializer)
    large = {}
    for name in reads:
        if name in sources or (value := graph.tensors.get(name)) is None:
            continue
        if value.nbytes <= _INLINE_BYTES or value.dtype.name not in ("float32", "float16", "int8", "uint8"):
            model.graph.initializer.append(numpy_helper.from_array(value, name))
        else:
            large[name] = value
            stub = model.graph.initializer.add(name=name, dims=value.shape, data_location=onnx.TensorProto.EXTERNAL)
            stub.data_type = helper.np_dtype_to_tensor_dtype(value.dtype)
            stub.external_data.add(key="location", value="memory")
    return model, large


def describe(name: str, values: Sequence[Any]) -> onnx.ValueInfoProto:
    """Declare a tensor from examples of it: an axis is fixed where they all agree."""
    first = values[0]
    if isinstance(first, list):
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(first[0].dtype), None)
    shapes = {value.shape for value in values}
    shape = None
    if len(set(map(len, shapes))) == 1:
        shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(first.dtype), shape)
