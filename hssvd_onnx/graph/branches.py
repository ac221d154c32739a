"""Moving the nodes of an `If` out of their branch, where passes can work on them, and back in.

A hoisted branch only passes outer tensors on. The `If` stays, so the graph still computes the same, and no pass
reaches across it.
"""

from collections.abc import Mapping
from copy import deepcopy

import onnx
from onnx import helper, numpy_helper

from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node, bodies, defined, nested
from hssvd_onnx.graph.operators import PRODUCTS, RECURRENT

BRANCHES = "else_branch", "then_branch"
"""In the order of the condition's values."""
_HAD_WEIGHTS = "its weights were stored inside it"


def conditionals(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "If"]


def holds_weights(body: onnx.GraphProto) -> bool:
    scopes = [body, *(inner for node in body.node for inner in nested(node))]
    return any(node.op_type in PRODUCTS | RECURRENT for scope in scopes for node in scope.node)


def passed_on(node: Node, branch: str) -> list[str]:
    """The outer tensors that a hoisted branch returns, or none if it computes anything."""
    body = node.attributes[branch]
    copied = {inner.output[0]: inner.input[0] for inner in body.node if inner.op_type == "Identity"}
    names = [copied.get(value.name, value.name) for value in body.output]
    return names if defined(body).isdisjoint(names) else []


def hoist(graph: Graph, node: Node, branch: str) -> Node:
    """Returns the `If` as it is now."""
    body, names = node.attributes[branch], _import(graph, node, branch)
    copies = [helper.make_node("Identity", [name], [graph.fresh(f"{name}/returned")]) for name in names]
    hoisted = _like(body, copies, [copy.output[0] for copy in copies])
    if any(value.ndim > 1 for value in body_graph(graph, body).tensors.values()):
        hoisted.doc_string = _HAD_WEIGHTS
    return graph.add(node.edited(None, None, "", **{branch: hoisted}))


def inline(graph: Graph, node: Node, branch: str) -> None:
    """Put one branch in the place of the `If`."""
    for name, output in zip(_import(graph, node, branch), node.outputs, strict=True):
        graph.emit("Identity", [name], node.name, output)
    graph.prune()


def along(graph: Graph, path: Mapping[str, bool]) -> Graph:
    """A copy without the `If`s whose conditions are given."""
    graph = graph.copy()
    while node := next((x for x in conditionals(graph) if x.inputs[0] in path), None):
        inline(graph, node, BRANCHES[path[node.inputs[0]]])
    return graph


def only_in(graph: Graph, node: Node, branch: str) -> list[Node]:
    """The nodes that nothing but this hoisted branch needs."""
    rest = node.edited(None, None, "", **{branch: None})
    others = set(graph.upstream([*graph.outputs, *rest.reads], node.outputs))
    return [x for x in graph.upstream(passed_on(node, branch)) if x not in others]


def sunk(graph: Graph) -> Graph:
    """The graph as it is saved: each hoisted branch is back inside its `If`, with its weights if it had them."""
    for output in [node.output for node in conditionals(graph)]:
        for branch in BRANCHES:
            if nodes := only_in(graph, graph.producers[output], branch):
                graph = graph.copy()
                graph.prune()
                _sink(graph, graph.producers[output], branch, nodes)
    return graph


def _sink(graph: Graph, node: Node, branch: str, nodes: list[Node]) -> None:
    protos, names = [x.proto for x in nodes], list[str]()
    for name in passed_on(node, branch):
        if name in names or graph.producers.get(name) not in nodes:
            protos.append(helper.make_node("Identity", [name], [name := graph.fresh(f"{name}/returned")]))
        names.append(name)
    body = _like(node.attributes[branch], protos, names)
    if node.attributes[branch].doc_string == _HAD_WEIGHTS:
        outside = {*graph.outputs, *(value.name for value in graph.defaults)}
        own = [x for x in graph.tensors if x not in outside and set(graph.readers(x)) <= set(nodes)]
        body.initializer.extend(numpy_helper.from_array(graph.tensors[name], name) for name in own)
    graph.add(node.edited(None, None, "", **{branch: body}))
    graph.prune()


def body_graph(graph: Graph, body: onnx.GraphProto) -> Graph:
    """A subgraph by itself. The outer tensors that it reads are missing from it."""
    return Graph(helper.make_model(body, ir_version=graph.shell.ir_version, opset_imports=graph.shell.opset_import))


def _like(body: onnx.GraphProto, nodes: list[onnx.NodeProto], outputs: list[str]) -> onnx.GraphProto:
    values = [onnx.ValueInfoProto(name=name, type=x.type) for name, x in zip(outputs, body.output, strict=True)]
    return helper.make_graph(nodes, body.name, [], values)


def _import(graph: Graph, node: Node, branch: str) -> list[str]:
    """Add a branch's nodes and weights, and return its results. Names that another scope uses too are changed."""
    body = node.attributes[branch]
    inner = body_graph(graph, body)
    rest = [node.edited(None, None, "", **{branch: None}), *(x for x in graph.producers.values() if x is not node)]
    taken = {*graph.tensors, *graph.producers, *(name for x in rest for g in nested(x.proto) for name in defined(g))}
    names = {name: graph.fresh(name) for name in sorted(defined(body) & taken)}
    node_names = {x.proto.name for x in rest} - {""}
    graph.tensors.update({names.get(name, name): value for name, value in inner.tensors.items()})
    for proto in (deepcopy(x.proto) for x in inner.nodes):
        _rename(proto, names)
        if proto.name in node_names:
            proto.name = graph.fresh(proto.name)
        graph.add(Node(proto))
    return [names.get(name, name) for name in inner.outputs]


def _rename(proto: onnx.NodeProto, names: Mapping[str, str]) -> None:
    for field in (proto.input, proto.output):
        field[:] = [names.get(name, name) for name in field]
    for body in bodies(proto):
        outer = {old: new for old, new in names.items() if old not in defined(body)}
        for value in body.output:
            value.name = outer.get(value.name, value.name)
        for inner in body.node:
            _rename(inner, outer)
