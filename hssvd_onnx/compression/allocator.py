"""Choosing an option for every layer and a width for every narrowing: a multiple-choice knapsack, by its Lagrangian."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from hssvd_onnx.arrays import Array, Count
from hssvd_onnx.passes.candidates import Candidates, LayerCandidates, WidthCandidates
from hssvd_onnx.targets.base import Op

Cost = Callable[[Op], Count]
Choice = tuple[Candidates, int]
_WASTE = 0.005
"""The share of the whole cost that a plan may leave unspent."""
_HALVINGS = 4
_ALL = -1  # in place of a narrowing's option: every one of them, along a new first axis


@dataclass(frozen=True)
class Objective:
    cost: Cost
    """What the budget counts."""
    price: Cost
    """What drift is traded against. It may also reward speed that the budget doesn't ask for."""
    time: Cost | None
    """If given, no layer may get slower."""


@dataclass(frozen=True)
class Plan:
    choices: tuple[Choice, ...]
    """Narrowings that change something, then an offer for every layer."""
    saved: float
    rate: float
    """The drift accepted for a unit of price."""

    @property
    def drift(self) -> float:
        return float(sum(curve.drift[option] for curve, option in self.choices))


class _Slot:
    """The offers that claim the same layers, as one list of options. A single layer's first one leaves it whole."""

    def __init__(
        self, offers: list[LayerCandidates], narrowings: Mapping[str, list[WidthCandidates]], objective: Objective
    ) -> None:
        self.offers, self.objective, self.names = offers, objective, offers[0].names
        self.options: list[Choice] = [(offer, option) for offer in offers for option in range(len(offer.drift))]
        self.narrowings = list(dict.fromkeys(n for name in offers[0].names for n in narrowings.get(name, ())))
        self.wholes = offers[:1]
        self._rigid = np.concatenate([np.full(len(offer.drift), offer.rigid) for offer in offers])
        self._tables: dict[tuple[int, ...], tuple[Array, Array]] = {}
        self.refresh()

    def refresh(self) -> None:
        self.drift = np.concatenate([offer.drift for offer in self.offers])

    def table(self, widths: Mapping[WidthCandidates, int]) -> tuple[Array, Array]:
        """The price and the cost of every option: `[widths, options]`."""
        key = tuple(widths[narrowing] for narrowing in self.narrowings)
        if key not in self._tables:
            sizes: dict[str, list[Count]] = {
                layer.name: [layer.inputs, layer.outputs] for layer in self.offers[0].layers
            }
            rows = 1
            for narrowing, option in zip(self.narrowings, key, strict=True):
                width = narrowing.ranks if option == _ALL else narrowing.ranks[option, 0]
                rows = max(rows, np.size(width))
                for side, units in enumerate((narrowing.readers, narrowing.writers)):
                    for name in units.keys() & sizes.keys():
                        sizes[name][side] = sizes[name][side] - (narrowing.ranks[-1, 0] - width) * units[name]
            ends = {name: (inputs, outputs) for name, (inputs, outputs) in sizes.items()}
            ops = [offer.ops(ends) for offer in self.offers]

            def total(cost: Cost) -> Array:
                parts = zip(self.offers, ops, strict=True)
                return np.hstack([sum(map(cost, nodes)) + np.zeros((rows, len(offer.drift))) for offer, nodes in parts])

            price = total(self.objective.price)
            if time := self.objective.time:
                allowed = sum(time(op) for whole in self.wholes for op in whole.ops(ends))
                price[total(time) > allowed * (1 + 1e-9)] = np.inf
            narrowed = sum(x.inputs + x.outputs - sum(sizes[x.name]) for x in self.offers[0].layers) > np.zeros(
                (rows, 1)
            )
            price[narrowed & self._rigid] = np.inf
            self._tables[key] = price, total(self.objective.cost)
        return self._tables[key]

    def best(self, widths: Mapping[WidthCandidates, int], rate: float) -> "_Cover":
        """The option with the least drift plus price."""
        price, cost = self.table(widths)
        values = self.drift + rate * price
        picks, rows = values.argmin(1), np.arange(len(values))
        return _Cover(values[rows, picks], cost[rows, picks], [self.options[picks[0]]])


class _Cover(NamedTuple):
    """The best choices for some layers. The first two fields have an entry for each width."""

    value: Array
    cost: Array
    choices: list[Choice]
    """At the first width."""

    def __or__(self, other: "_Cover") -> "_Cover":
        better = other.value < self.value
        value, cost = np.where(better, other.value, self.value), np.where(better, other.cost, self.cost)
        return _Cover(value, cost, other.choices if better[0] else self.choices)


class _Cluster:
    """Layers that are linked by joint offers, which may nest or overlap. A choice covers each layer exactly once."""

    def __init__(self, singles: list[_Slot], joints: Sequence[_Slot] = ()) -> None:
        self.singles, self.joints = singles, joints
        place = {slot.names[0]: index for index, slot in enumerate(singles)}
        self._starting: list[list[tuple[_Slot, frozenset[int]]]] = [[] for _ in singles]
        for slot in (*singles, *joints):
            first, *later = sorted(place[name] for name in slot.names)
            self._starting[first].append((slot, frozenset(later)))

    def best(self, widths: Mapping[WidthCandidates, int], rate: float) -> _Cover:
        """Dynamic programming along the layers, where a state is the set of later ones that are already covered."""
        if not self.joints:
            return self.singles[0].best(widths, rate)
        covers = {frozenset[int](): _Cover(np.zeros(1), np.zeros(1), [])}
        for index, slots in enumerate(self._starting):
            options = [(slot.best(widths, rate), later) for slot, later in slots]
            previous, covers = covers, {}
            for covered, cover in previous.items():
                steps = [(covered - {index}, cover)]
                if index not in covered:
                    steps = [
                        (covered | later, _Cover(cover.value + x.value, cover.cost + x.cost, cover.choices + x.choices))
                        for x, later in options
                        if covered.isdisjoint(later)
                    ]
                for state, step in steps:
                    covers[state] = covers[state] | step if state in covers else step
        return covers[frozenset()]


def _clusters(slots: Mapping[tuple[str, ...], _Slot]) -> list[_Cluster]:
    singles = {names[0]: slot for names, slot in slots.items() if len(names) == 1}
    joints = [slot for names, slot in slots.items() if len(names) > 1]
    linked = DisjointSet(singles)
    for slot in joints:
        slot.wholes = [singles[name].offers[0] for name in slot.names]
        for name in slot.names:
            linked.merge(slot.names[0], name)
    members: dict[str, list[_Slot]] = {}
    for slot in (*joints, *singles.values()):
        members.setdefault(linked[slot.names[0]], []).append(slot)
    clusters = [
        _Cluster([x for x in group if len(x.names) == 1], [x for x in group if len(x.names) > 1])
        for group in members.values()
    ]
    return sorted(clusters, key=lambda cluster: bool(cluster.joints))


class Allocator:
    """Each layer needs an offer of its own, whose first option leaves it whole."""

    def __init__(self, curves: Sequence[Candidates], objective: Objective) -> None:
        self._narrowings = [curve for curve in curves if isinstance(curve, WidthCandidates)]
        claims: dict[tuple[str, ...], list[LayerCandidates]] = {}
        for offer in (curve for curve in curves if isinstance(curve, LayerCandidates)):
            claims.setdefault(offer.names, []).append(offer)
        by_layer: dict[str, list[WidthCandidates]] = {}
        for narrowing in self._narrowings:
            for name in narrowing.names:
                by_layer.setdefault(name, []).append(narrowing)
        self._slots = {names: _Slot(offers, by_layer, objective) for names, offers in claims.items()}
        self._clusters = _clusters(self._slots)
        self._touched: dict[WidthCandidates, list[_Cluster]] = {narrowing: [] for narrowing in self._narrowings}
        for cluster in self._clusters:
            for narrowing in {narrowing for slot in cluster.singles for narrowing in slot.narrowings}:
                self._touched[narrowing].append(cluster)
        self._between = {
            n: [
                sum(map(cost, n.ops(n.ranks[:, 0]))) + np.zeros(len(n.ranks))
                for cost in (objective.price, objective.cost)
            ]
            for n in self._narrowings
        }
        self._full = {narrowing: len(narrowing.ranks) - 1 for narrowing in self._narrowings}
        tables = [slot.table(self._full) for names, slot in self._slots.items() if len(names) == 1]
        self._price, self._cost = (
            sum(table[part][0, 0] for table in tables) + sum(costs[part][-1] for costs in self._between.values())
            for part in (0, 1)
        )
        self._rates = np.array([1e-12, 1e12]) / max(self._price, 1e-9)

    def saving(self, amount: float) -> Plan:
        """The least drift that saves this much; failing that, the plan that saves most."""
        rate = self._bisect(lambda plan: plan.saved >= amount)[1]
        widths = self._widths(rate)
        picks = {cluster: cluster.best(widths, rate)[1:] for cluster in self._clusters}
        slack = self._plan(widths, picks, rate).saved - amount
        # Spend what is left: lower the rate, and take each move that still fits.
        for lower in rate * np.geomspace(0.98, 1e-3, 40) if slack > 0 else ():
            for narrowing, clusters in self._touched.items():
                trial = widths | {narrowing: self._width(narrowing, widths, lower)}
                if trial[narrowing] != widths[narrowing]:
                    moved = {cluster: cluster.best(trial, lower)[1:] for cluster in clusters}
                    between = self._between[narrowing][1]
                    extra = between[trial[narrowing]] - between[widths[narrowing]]
                    extra += sum(moved[cluster][0][0] - picks[cluster][0][0] for cluster in clusters)
                    if 0 <= extra <= slack:
                        widths, picks, slack = trial, picks | moved, slack - extra
            for cluster in self._clusters:
                cost, choices = cluster.best(widths, lower)[1:]
                if (extra := cost[0] - picks[cluster][0][0]) <= slack:
                    picks[cluster], slack = (cost, choices), slack - extra
        # With few layers, the options that a rate can reach may be far apart. Those between them still beat waste.
        for cluster in (cluster for cluster in self._clusters if not cluster.joints and slack > _WASTE * self._cost):
            (slot,), spent = cluster.singles, picks[cluster][0][0]
            price, cost = (table[0] for table in slot.table(widths))
            best = int(np.where(np.isfinite(price) & (cost <= spent + slack), slot.drift, np.inf).argmin())
            picks[cluster], slack = (cost[[best]], [slot.options[best]]), slack - (cost[best] - spent)
        return self._plan(widths, picks, rate)

    def most_saved(self) -> float:
        return self._at(self._rates[1]).saved

    def within(self, drift: float) -> Plan:
        """The cheapest plan whose predicted drift is at most this."""
        best, over = map(self._at, self._bisect(lambda plan: plan.drift > drift))
        # The plans that a rate reaches may be far apart, so look between those two as well.
        low, high = best.saved, over.saved
        for _ in range(_HALVINGS):
            if high - low <= _WASTE * self._cost:
                break
            plan = self.saving(middle := (low + high) / 2)
            if plan.drift <= drift:
                best, low = plan, plan.saved
            else:
                high = middle
        return best

    def frontier(self, plan: Plan) -> list[Plan]:
        """Plans on both sides of this one."""
        return [self._at(plan.rate * factor) for factor in np.geomspace(1 / 64, 64, 13)]

    def curve(self) -> list[Plan]:
        """Plans from one that saves nothing to the one that saves most."""
        return [self._at(rate) for rate in (self._rates[0], *np.geomspace(0.1, 1e4, 21) / self._price, self._rates[1])]

    def contenders(self, plan: Plan) -> Iterator[Choice]:
        """For each form, the option that changes something and is nearest to being chosen, if it is near at all."""
        widths = self._full | {curve: option for curve, option in plan.choices if isinstance(curve, WidthCandidates)}
        for narrowing in self._narrowings:
            if len(narrowing.ranks) > 1:
                yield narrowing, min(widths[narrowing], len(narrowing.ranks) - 2)
        for names, slot in self._slots.items():
            price, whole = slot.table(widths)[0][0], sum(self._slots[name,].table(widths)[0][0, 0] for name in names)
            values = np.where(price < whole, slot.drift + plan.rate * price, np.inf)
            best = int(values.argmin())
            if np.isfinite(values[best]) and slot.drift[best] < 20 * plan.rate * (whole - price[best]):
                yield slot.options[best]

    def refresh(self) -> None:
        """Take in curves whose drift has been corrected."""
        for slot in self._slots.values():
            slot.refresh()

    def _bisect(self, enough: Callable[[Plan], bool]) -> tuple[float, float]:
        """The rates just below and just above the point where `enough` turns true."""
        low, high = np.log(self._rates)
        for _ in range(16):
            middle = (low + high) / 2
            low, high = (low, middle) if enough(self._at(np.exp(middle))) else (middle, high)
        return float(np.exp(low)), float(np.exp(high))

    def _at(self, rate: float) -> Plan:
        widths = self._widths(rate)
        return self._plan(widths, {cluster: cluster.best(widths, rate)[1:] for cluster in self._clusters}, rate)

    def _widths(self, rate: float) -> dict[WidthCandidates, int]:
        """Coordinate descent: a width changes the cost of its neighbours' forms, and those what a width saves."""
        widths = dict(self._full)
        for _ in range(2):
            for narrowing in self._narrowings:
                widths[narrowing] = self._width(narrowing, widths, rate)
        return widths

    def _width(self, narrowing: WidthCandidates, widths: dict[WidthCandidates, int], rate: float) -> int:
        free = widths | {narrowing: _ALL}
        values = narrowing.drift + rate * self._between[narrowing][0]
        values = values + sum(cluster.best(free, rate)[0] for cluster in self._touched[narrowing])
        return len(values) - 1 - int(values[::-1].argmin())

    def _plan(
        self, widths: dict[WidthCandidates, int], picks: Mapping[_Cluster, tuple[Array, list[Choice]]], rate: float
    ) -> Plan:
        cost = sum(cost[0] for cost, _ in picks.values()) + sum(self._between[n][1][w] for n, w in widths.items())
        narrowed: list[Choice] = [(n, width) for n, width in widths.items() if width != self._full[n]]
        return Plan(
            (*narrowed, *(choice for _, choices in picks.values() for choice in choices)), self._cost - cost, rate
        )
