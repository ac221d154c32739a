from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from hssvd_onnx.compression.allocator import Allocator, Objective
from hssvd_onnx.compression.budgets import macs
from hssvd_onnx.passes.candidates import LayerCandidates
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
