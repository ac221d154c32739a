from itertools import combinations, product
from types import SimpleNamespace

import numpy as np
import pytest

from hssvd_onnx.compression.allocator import Allocator, Objective
from hssvd_onnx.compression.budgets import macs
from hssvd_onnx.passes.candidates import LayerCandidates, WidthCandidates
from hssvd_onnx.targets import Op


class Listed(LayerCandidates):
    def __init__(self, names, costs, drift):
        self.layers = tuple(SimpleNamespace(name=name, inputs=1, outputs=1) for name in names)
        self.costs, self.drift = np.array(costs), np.array(drift, float)

    def ops(self, sizes):
        return [Op("linear", 1, self.costs, 1, 1)]

    def build(self, state, option, refit):
        raise NotImplementedError


@pytest.mark.parametrize("seed", range(10))
def test_plans_fit_their_budget_and_come_near_the_best_by_enumeration(seed):
    rng, costs = np.random.default_rng(seed), np.arange(100, 0, -10)
    drifts = [np.append(0, np.sort(rng.random(9) ** 2).cumsum()) * rng.uniform(0.2, 5) for _ in range(4)]
    offers = [Listed(name, costs, drift) for name, drift in zip("abcd", drifts, strict=True)]
    allocator = Allocator(offers, Objective(macs, macs, None))
    plan = allocator.saving(170)
    feasible = (picks for picks in product(range(10), repeat=4) if 400 - costs[list(picks)].sum() >= 170)
    assert 400 - sum(offer.costs[option] for offer, option in plan.choices) == plan.saved >= 170
    assert plan.drift <= 1.02 * min(sum(drift[pick] for drift, pick in zip(drifts, p, strict=True)) for p in feasible)
    assert allocator.within(plan.drift / 2).drift <= plan.drift / 2


@pytest.mark.parametrize(("joint_drift", "names"), [(0.5, [("a", "b")]), (5, [("a",), ("b",)])])
def test_a_joint_offer_replaces_its_layers_own_only_when_it_is_better(joint_drift, names):
    offers = [Listed("a", [100, 50], [0, 1]), Listed("b", [100, 50], [0, 1]), Listed("ab", [100], [joint_drift])]
    assert [offer.names for offer, _ in Allocator(offers, Objective(macs, macs, None)).saving(100).choices] == names


def test_no_layer_gets_slower():
    offers = [Listed("a", [100], [0]), Listed("a", [60, 20], [1, 2])]
    assert (
        Allocator(offers, Objective(macs, macs, lambda op: np.where(op.outputs == 20, 999, op.outputs)))
        .saving(70)
        .saved
        == 40
    )


def test_a_drift_limit_reaches_the_options_that_no_rate_does():
    """The middle option lies above the line between its neighbours."""
    offers = [Listed("a", [100, 60, 0], [0, 0.7, 1])]
    assert Allocator(offers, Objective(macs, macs, None)).within(0.8).saved == 40


@pytest.mark.parametrize("seed", range(10))
def test_offers_that_nest_or_overlap_cover_each_layer_once_at_the_least_drift(seed):
    rng, claims = np.random.default_rng(seed), ["a", "b", "c", "d", "ab", "bc", "cd", "ac", "abc", "abcd"]
    drifts = {names: rng.uniform(0.3, 1) * len(names) for names in claims}
    wholes = [Listed(name, [100], [0]) for name in "abcd"]
    halves = [Listed(names, [50 * len(names)], [drift]) for names, drift in drifts.items()]
    plan = Allocator([*wholes, *halves], Objective(macs, macs, None)).saving(200)
    subsets = (part for count in range(1, 5) for part in combinations(claims, count))
    covers = [part for part in subsets if sorted("".join(part)) == list("abcd")]
    assert sorted(name for offer, _ in plan.choices for name in offer.names) == list("abcd")
    assert plan.saved == 200
    assert plan.drift == pytest.approx(min(sum(map(drifts.get, part)) for part in covers))


class Dense(LayerCandidates):
    """A product that is left whole, and a form of it with one bottleneck."""

    def __init__(self, name, inputs, outputs, rank, drift):
        self.layers = (SimpleNamespace(name=name, inputs=inputs, outputs=outputs),)
        self.rank, self.drift = rank, np.array([0, drift])

    def ops(self, sizes):
        inputs, outputs = sizes[self.names[0]]
        return [Op("linear", 1, np.where([True, False], inputs * outputs, self.rank * (inputs + outputs)), 1, 1)]

    build = Listed.build


class Widths(WidthCandidates):
    def __init__(self, writer, reader, widths, drift):
        self.layers, self.ranks, self.drift = (*writer.layers, *reader.layers), np.array(widths)[:, None], drift
        self.writers, self.readers = {writer.names[0]: 1}, {reader.names[0]: 1}

    def ops(self, widths):
        return [Op("linear", 1, widths, 1, 1)]

    build = Listed.build


@pytest.mark.parametrize("seed", range(10))
def test_a_width_is_priced_in_both_of_its_layers_and_in_the_nodes_between(seed):
    rng, widths = np.random.default_rng(seed), [16, 32, 48, 64]
    first, second = Dense("a", 20, 64, 8, rng.uniform(0.5, 2)), Dense("b", 64, 30, 8, rng.uniform(0.5, 2))
    pruning = Widths(first, second, widths, np.array([9, 4, 1, 0]) * rng.uniform(0.05, 0.5))

    def cost(width, split_first, split_second):
        before, after = (
            8 * (20 + width) if split_first else 20 * width,
            8 * (width + 30) if split_second else width * 30,
        )
        return before + width + after

    allocator = Allocator([first, second, pruning], Objective(macs, macs, None))
    for plan in allocator.frontier(allocator.saving(1500)):
        chosen = {pruning: 3} | dict(plan.choices)
        assert plan.saved == cost(64, 0, 0) - cost(widths[chosen[pruning]], chosen[first], chosen[second])
    assert allocator.most_saved() == cost(64, 0, 0) - cost(16, 1, 1)
    plan = allocator.saving(1500)
    feasible = [
        x for x in product(range(4), (0, 1), (0, 1)) if cost(64, 0, 0) - cost(widths[x[0]], *x[1:]) >= plan.saved
    ]
    assert plan.saved >= 1500
    assert plan.drift == pytest.approx(min(pruning.drift[w] + first.drift[a] + second.drift[b] for w, a, b in feasible))
