"""Finding the int8 kernels that a model could have on its target."""

from collections.abc import Iterator

from hssvd_onnx.analysis.discontinuities import before_rounding
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.analysis.tables_and_cells import Table
from hssvd_onnx.graph.node import Node
from hssvd_onnx.passes.base import Skip
from hssvd_onnx.passes.quantization import cpu_kernels, npu_kernels
from hssvd_onnx.passes.quantization.kernels import Kernel, why_not


def find_kernels(model: ModelAnalysis, has_data: bool) -> Iterator[Kernel | Skip]:
    """In graph order. Each layer and cell that can't be in int8 has a reason."""
    rules = cpu_kernels if model.capabilities.is_this_machine else npu_kernels
    sensitive, taken = before_rounding(model.graph), set[Node]()
    sites = {x.nodes[0]: x for x in (*model.layers, *model.frozen, *model.others) if not isinstance(x, Table)}
    for node in model.ops:
        found: Kernel | str | None = None
        if site := sites.get(node):
            found = why_not(model, site, sensitive) or rules.with_weights(model, site)
            if isinstance(found, Kernel) and found.kind == "static" and not has_data:
                found = "a convolution's ranges need sample inputs"
            if isinstance(found, str):
                yield Skip(site.name, found)
        elif has_data and node not in taken and node.output not in sensitive:
            found = rules.without_weights(model, node)
        if isinstance(found, Kernel):
            taken.update(found.nodes)
            yield found


def chosen_kernels(model: ModelAnalysis, has_data: bool = True) -> list[Kernel]:
    """Those that are priced in int8."""
    kernels = (x for x in find_kernels(model, has_data) if isinstance(x, Kernel))
    return [kernel for kernel in kernels if model.ops[kernel.nodes[0]].precision == "i8"]
