from types import SimpleNamespace

import numpy as np
import pytest

from hssvd_onnx.compression import restructuring
from hssvd_onnx.passes.restructuring.base import Change

RANKS = np.array([1, 0.5]), np.array([0, 40.0])


def chosen(changes, share, together, monkeypatch, curve=RANKS):
    """`together` gives the loss of some changes at once, from the sum of their drifts."""
    monkeypatch.setattr(restructuring, "edited", lambda _, edits: SimpleNamespace(inputs=[Name], drift=sum(edits)))
    trials = SimpleNamespace(usual=16, losses=lambda graph, *_: np.array([together(graph.drift)]))
    search = restructuring.Restructuring(None, SimpleNamespace(trials=trials, calibrated=None))
    search._groups = [[change] for change in changes]
    return search.for_share(share, curve)


class Name:
    name = "x"


def change(saving, drift, moves=False):
    return Change(axis="", description="", layers=[], saving=saving, drift=drift, apply=drift, moves_positions=moves)


@pytest.mark.parametrize("seed", range(5))
def test_the_knapsack_finds_what_trying_every_subset_does(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    savings, drifts = rng.integers(1, 12, 8) / 100, rng.random(8)
    subsets = (np.arange(256)[:, None] >> np.arange(8)) % 2
    best = (subsets @ drifts)[subsets @ savings > 0.205].min()
    picks = chosen(list(map(change, savings, drifts)), 0.795, float, monkeypatch, (np.ones(1), np.zeros(1)))
    assert sum(x.drift for x in picks) == pytest.approx(best)


def test_changes_that_compound_give_way_to_ranks(monkeypatch):
    blocks = [change(0.1, 1 + n / 100) for n in range(4)]
    assert len(chosen(blocks, 0.6, float, monkeypatch)) >= 3
    assert len(chosen(blocks, 0.6, lambda alone: 10 * alone**2, monkeypatch)) == 1


def test_only_one_change_of_positions_is_taken(monkeypatch):
    assert len(chosen([change(0.2, 0.1, True), change(0.2, 0.1, True)], 0.6, float, monkeypatch)) == 1
