"""Token merging: a transformer whose output pools its tokens, or reads one, runs its later blocks on fewer."""

import logging
from collections.abc import Sequence
from functools import partial

import numpy as np

from hssvd_onnx.analysis.tokens import Cut, TokenRegion, find_cuts, token_region
from hssvd_onnx.arrays import Array
from hssvd_onnx.drift.rounding import relative_change
from hssvd_onnx.errors import ModelError
from hssvd_onnx.graph.graph import Graph, declared_shape, has_fixed_sizes
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.passes.base import Match, Skip
from hssvd_onnx.passes.restructuring.base import LEAST_SAVING, Alternatives, Change, ProbedModel, RestructuringPass
from hssvd_onnx.passes.restructuring.token_merge import fewest_tokens, merge_tokens
from hssvd_onnx.system.logs import Tolerating

_log = logging.getLogger(__name__)
_LEAST_TOKENS, _FEWEST_LEFT, _LEVELS = 16, 0.06, 48
_SCHEDULES, _MEASURED, _SAMPLES = 20, 3, 64
_SAME = 1e-2
"""The relative change in an output that another order of summing explains."""


class MergeTokens(RestructuringPass):
    """Average similar tokens after attention blocks. How many each block leaves is fixed, and chosen by probes."""

    name, axis = "merge_tokens", "tokens"

    def find(self, model: ProbedModel) -> Alternatives:
        cuts = find_cuts(model)
        if not cuts or model.saves == "size":
            return
        if isinstance(region := _mergeable(model, cuts), str):
            yield Skip(cuts[0].softmax.name, region)
        else:
            layers = [x.name for x in model.layers if x.nodes[0] in region.segments]
            yield Match(layers, partial(self._measure, model, region, layers))

    def _measure(self, model: ProbedModel, region: TokenRegion, layers: Sequence[str]) -> Sequence[Change]:
        """A few schedules are measured whole, and correct the predicted drift of the others."""
        schedules = _schedules(model, region)
        graphs = {counts: partial(model.edited, partial(merge_tokens, region, counts)) for counts in schedules}
        savings = {x: model.saving(model.ops.values(), model.of(graph()).ops.values()) for x, graph in graphs.items()}
        useful = [counts for counts in schedules if savings[counts] >= LEAST_SAVING]
        if not useful:
            return []
        known = [useful[int(place)] for place in np.unique(np.linspace(0.15, 0.85, _MEASURED) * len(useful) // 1)]
        measured = [model.trials.losses(graphs[x](), region.cuts[0].tensor, _SAMPLES).mean() for x in known]
        predicted = np.log([schedules[counts] for counts in known])
        corrections = np.log(np.maximum(measured, 1e-12)) - predicted
        return [
            Change(
                axis=self.axis,
                description="tokens merge: " + " → ".join(map(str, dict.fromkeys([region.count, *counts]))),
                layers=layers,
                saving=savings[counts],
                drift=schedules[counts] * float(np.exp(np.interp(np.log(schedules[counts]), predicted, corrections))),
                apply=partial(merge_tokens, region, counts),
                moves_positions=True,
            )
            for counts in useful
        ]


def _mergeable(model: ProbedModel, cuts: Sequence[Cut]) -> TokenRegion | str:
    """The region from the first cut after which the order of the tokens doesn't matter, or why there is none."""
    graph = model.graph
    if graph.opset < 11 or not model.target.runs("TopK"):
        return "merging tokens needs TopK, and opset 11"
    if not has_fixed_sizes(graph):
        return "the number of tokens isn't fixed"
    for first in range(len(cuts)):
        region = token_region(model, cuts[first:])
        exits = [name for _, name, _ in region.exits]
        if region.count < _LEAST_TOKENS or not region.axes.keys().isdisjoint(graph.outputs):
            break
        if any(len(model.trace.shapes[name]) != 3 or len(region.axes[name]) > 1 for name in exits):
            continue
        if any(layer.nodes[0] in region.segments for layer in model.frozen):
            return "--skip or --only excludes a layer that would run on fewer tokens"
        if _ignores_order(model, region):
            return region if _keeps_samples_apart(model, region) else "merged tokens don't follow its batch"
    return "it has few tokens, or its output depends on where each one is"


def _ignores_order(model: ProbedModel, region: TokenRegion) -> bool:
    graph, cut = model.graph.copy(), region.cuts[0]
    order = np.arange(region.count)
    np.random.default_rng(0).shuffle(order[region.special :])
    readers = graph.readers(cut.tensor)
    graph.rewire(readers, cut.tensor, graph.emit("Gather", [cut.tensor, order], "shuffle", axis=3 + cut.axis))
    return relative_change(Session(model.graph), Session(graph), model.samples[:2]) < _SAME


def _keeps_samples_apart(model: ProbedModel, region: TokenRegion) -> bool:
    """Whether the merged model runs, and gives each sample of a larger batch what it gives that sample alone."""
    feed = model.samples[0]
    with Tolerating(_log, "the model doesn't run with merged tokens", ModelError):
        session = Session(_merged_once(model, region, 0, fewest_tokens(region.count, region.special)))
        alone = session(feed)
        free = [x.name for x in model.graph.inputs if any(isinstance(n, str) for n in declared_shape(x) or ())]
        joined = session(feed | {name: np.concatenate([feed[name], model.samples[1][name]]) for name in free})
        first = {name: joined[name][: len(x)] if x.ndim else joined[name] for name, x in alone.items()}
        return relative_change(lambda _: alone, lambda _: first, [feed]) < _SAME
    return False


def _merged_once(model: ProbedModel, region: TokenRegion, place: int, count: int) -> Graph:
    return model.edited(partial(merge_tokens, region, [region.count] * place + [count] * (len(region.cuts) - place)))


def _schedules(model: ProbedModel, region: TokenRegion) -> dict[tuple[int, ...], float]:
    """The best counts at each of many prices, with their predicted drift, from the mildest on.

    Going down to `n` of `N` tokens at cut `b` is taken to cost `weight[b] · log(N / n) ^ power`, less the same for the
    tokens that were gone already.
    """
    whole, half = region.count, fewest_tokens(region.count, region.special)
    levels = np.unique(np.rint(np.geomspace(max(_FEWEST_LEFT * whole, region.special + 4), whole, _LEVELS)).astype(int))
    costs = _segment_costs(model, region, levels / whole)
    once = model.of(_merged_once(model, region, 0, half))
    merged = _segment_costs(model, region, np.array([half / whole, 1])).sum(0)
    overhead = float(sum(map(model.cost, once.ops.values())) - sum(map(model.cost, model.ops.values())))
    overhead = max(overhead - merged[0] + merged[1], 0)
    if (costs[:, -1] - costs[:, 0]).sum() < 2 * overhead:
        return {}
    weights, power = _probe(model, region, half)
    depth = np.log(whole / levels) ** power
    steps = depth - depth[:, None]  # [before, after]
    fewest = np.array([fewest_tokens(int(count), region.special) for count in levels])
    is_allowed = (levels <= levels[:, None]) & (levels >= fewest[:, None])
    merging = overhead * (levels < levels[:, None]) * (levels[:, None] / whole)

    def best(rate: float) -> tuple[tuple[int, ...], float]:
        value, picks = np.zeros(len(levels)), []
        for weight, cost in zip(weights[::-1], costs[::-1], strict=True):
            table = np.where(is_allowed, weight * steps + rate * (cost + merging) + value, np.inf)
            value = table.min(1)
            picks.append(table.argmin(1))
        path = [len(levels) - 1]
        for pick in picks[::-1]:
            path.append(int(pick[path[-1]]))
        return tuple(levels[path[1:]].tolist()), float(weights @ np.diff(depth[path]))

    rates = np.geomspace(1e-3, 1e2, 200) * weights.mean() / costs[:, -1].sum()
    found = [item for item in dict(map(best, rates)).items() if item[1] > 0]
    kept = np.array([sum(costs[b, np.searchsorted(levels, n)] for b, n in enumerate(counts)) for counts, _ in found])
    wanted = np.linspace(kept.max(), kept.min(), _SCHEDULES) if found else ()
    return dict(found[int(np.abs(kept - aim).argmin())] for aim in wanted)


def _probe(model: ProbedModel, region: TokenRegion, half: int) -> tuple[Array, float]:
    """Each cut's weight, and the power that all share."""
    counts, trials = np.array([half, (region.count + half) // 2]), model.trials
    losses = [
        [trials.losses(_merged_once(model, region, place, n), cut.tensor, trials.usual).mean() for n in counts.tolist()]
        for place, cut in enumerate(region.cuts)
    ]
    logarithms, depths = np.log(np.maximum(losses, 1e-12)), np.log(np.log(region.count / counts))
    power = float(np.clip(np.median(logarithms[:, 0] - logarithms[:, 1]) / (depths[0] - depths[1]), 1.2, 3))
    _log.info("merging half the tokens after each block loses %s, with the power %.2g", np.exp(logarithms[:, 0]), power)
    return np.exp((logarithms - power * depths).mean(1)), power


def _segment_costs(model: ProbedModel, region: TokenRegion, shares: Array) -> Array:
    """`[segments, shares]`. Attention's own nodes go with the square of the share."""
    costs = np.zeros((len(region.cuts), len(shares)))
    for node, segment in region.segments.items():
        power = max(len(region.axes.get(name, ())) for name in (*node.reads, node.output))
        costs[segment] += model.cost(model.ops[node]) * shares**power
    return costs
