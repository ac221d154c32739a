"""Choosing an option for every layer and a width for every narrowing: a multiple-choice knapsack, by its Lagrangian."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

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
        self.offers, self.objective = offers, objective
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
                        sizes[name][side] = width * units[name]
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

    def best(self, widths: Mapping[WidthCandidates, int], rate: float) -> tuple[Array, Array, Array]:
        """For each width: the least drift plus price, its cost, and its option."""
        price, cost = self.table(widths)
        values = self.drift + rate * price
        picks, rows = values.argmin(1), np.arange(len(values))
        return values[rows, picks], cost[rows, picks], picks


@dataclass(frozen=True, eq=False)
class _Cluster:
    """Layers that either each take an option of their own, or all take a joint one."""

    singles: list[_Slot]
    joint: _Slot | None

    def best(self, widths: Mapping[WidthCandidates, int], rate: float) -> tuple[Array, Array, list[Choice]]:
        """For each width the least drift plus price, and its cost; and the choices at the first width."""
        results = [slot.best(widths, rate) for slot in self.singles]
        value, cost = (sum(result[part] for result in results) + np.zeros(1) for part in (0, 1))
        choices = [slot.options[result[2][0]] for slot, result in zip(self.singles, results, strict=True)]
        if self.joint is None:
            return value, cost, choices
        joint_value, joint_cost, picks = self.joint.best(widths, rate)
        better = joint_value < value
        choices = [self.joint.options[picks[0]]] if better[0] else choices
        return np.where(better, joint_value, value), np.where(better, joint_cost, cost), choices


class Allocator:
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
        joint = {name: names for names in claims if len(names) > 1 for name in names}
        self._clusters = []
        for names, slot in self._slots.items():
            if len(names) > 1:
                singles = [self._slots[name,] for name in names]
                slot.wholes = [single.offers[0] for single in singles]
                self._clusters.append(_Cluster(singles, slot))
            elif names[0] not in joint:
                self._clusters.append(_Cluster([slot], None))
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
        for cluster in (cluster for cluster in self._clusters if not cluster.joint and slack > _WASTE * self._cost):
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
