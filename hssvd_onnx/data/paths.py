"""Which way the samples go through a model's `If`s."""

import logging
from collections.abc import Sequence

import numpy as np

from hssvd_onnx.arrays import Feed
from hssvd_onnx.errors import ModelError
from hssvd_onnx.graph.branches import BRANCHES, conditionals, hoist, holds_weights, only_in
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.system.logs import Tolerating
from hssvd_onnx.system.threads import parallel

_log = logging.getLogger(__name__)

_LEAST_REACHING = 32
"""A branch needs this many samples, or else most of those that there are."""


def with_reached_branches(graph: Graph, samples: Sequence[Feed]) -> Graph:
    """The graph with every branch hoisted that has weights, and that enough samples reach."""
    seen: set[str] = set()
    while node := next((x for x in conditionals(graph) if x.output not in seen), None):
        seen.add(node.output)
        if not any(holds_weights(node.attributes[branch]) for branch in BRANCHES):
            continue
        taken = [int(x[node.inputs[0]].item()) for x in parallel(Session(graph, node.inputs), samples)]
        for branch, count in zip(BRANCHES, np.bincount(taken, minlength=2), strict=True):
            if holds_weights(node.attributes[branch]) and (count >= _LEAST_REACHING or 2 * count > len(samples)):
                with Tolerating(_log, f"a branch of {node} stays inside, since some samples can't run it", ModelError):
                    trial = graph.copy()
                    hoisted = hoist(trial, node, branch)
                    for _ in parallel(Session(trial), samples if count < len(samples) else samples[:1]):
                        pass
                    graph, node = trial, hoisted
    return graph


def serving_unreached_branches(graph: Graph) -> frozenset[str]:
    """The nodes before and after a branch that is still inside its `If`. No sample shows what a change does to it."""
    nodes: set[Node] = set()
    for node in conditionals(graph):
        if any(holds_weights(node.attributes[branch]) for branch in BRANCHES):
            later, own = set(node.outputs), {x for branch in BRANCHES for x in only_in(graph, node, branch)}
            nodes.update(x for x in graph.upstream(node.reads) if x not in own)
            for other in graph.nodes:
                if later.intersection(other.reads):
                    later.update(other.outputs)
                    nodes.add(other)
    return frozenset(name for node in nodes for name in (node.name, node.output))  # a shared name gives way
