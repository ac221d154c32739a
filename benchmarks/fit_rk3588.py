"""Fit the RK3588's prices to a CSV of per-layer timings from boards, and test them on tables left out of the fit.

    python benchmarks/fit_rk3588.py layers.csv

Boards time layers in profiling mode, which adds a charge to each that differs between boards. So each source gets a
constant of its own here, and `docs/rk3588.md` derives the one that holds outside that mode.

Columns: table, source, quality, op_type, dtype, n, cin, hin, win, cout, hout, wout, kh, kw, depthwise, time_us.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from hssvd_onnx.targets import Op, Rk3588
from hssvd_onnx.targets.rk3588 import PRICES, Prices

SIZES = ("n", "cin", "hin", "win", "cout", "hout", "wout", "kh", "kw", "depthwise")
ACTIVATIONS = {"Swish": "silu", "Sigmoid": "sigmoid", "Gelu": "gelu"}


def counts(row: dict[str, str]) -> list[float]:
    """The NPU cycles, lookups and DDR cycles that we predict from the layer's shape alone."""
    batch, inputs, high, wide, outputs, rows, columns, *kernel, is_depthwise = (int(row[key]) for key in SIZES)
    name, npu = row["op_type"], Rk3588("i8" if row["dtype"] == "INT8" else "fp")
    op = Op(
        kind="conv" if name.startswith("Conv") else "layout",
        inputs=inputs,
        outputs=outputs,
        positions=batch * rows * columns,
        input_positions=batch * high * wide,
        kernel=tuple(kernel),
        groups=inputs if is_depthwise else 1,
        op_type=name,
        activation=next((ours for theirs, ours in ACTIVATIONS.items() if theirs in name), ""),
        residual=name.startswith("ConvAdd"),
    )
    return [npu.npu_cycles(op), npu.lookups(op), npu.ddr_cycles(op)]


def fit(x: np.ndarray, boards: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
    """The three shared prices, and each board's constant, by robust least squares on logarithms."""
    names, board = np.unique(boards, return_inverse=True)

    def errors(logs: np.ndarray) -> np.ndarray:
        prices = np.exp(logs)
        return np.log(Prices(prices[3:][board], *prices[:3]).of(*x.T) / times)

    start = np.log([*PRICES[1:], *[20] * len(names)])
    found = np.exp(least_squares(errors, start, loss="soft_l1", f_scale=0.05).x)
    return found[:3], dict(zip(names, found[3:], strict=True))


def main() -> None:
    with Path(sys.argv[1]).open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["quality"].startswith(("good", "not a convolution"))]
    rows = [row for row in rows if "Attention" not in row["op_type"]]  # a row doesn't give its products' shapes
    x, times = np.array([counts(row) for row in rows], float), np.array([float(row["time_us"]) for row in rows])
    tables = np.array([row["table"] for row in rows])
    boards = np.array([row["source"].split()[0] for row in rows])

    def ratios(fitted: np.ndarray) -> np.ndarray:
        """A board that had no part in the fit gets the median constant."""
        prices, constants = fit(x[fitted], boards[fitted], times[fitted])
        own = np.array([constants.get(board, np.median(list(constants.values()))) for board in boards])
        return Prices(own, *prices).of(*x.T) / times

    prices, constants = fit(x, boards, times)
    for name, value in (*zip(Prices._fields[1:], prices, strict=True), *constants.items()):
        print(f"{name}: {value:.3g} µs")
    errors = abs(ratios(times > 0) - 1)
    kinds = {"all": times > 0, "depthwise": [row["depthwise"] == "1" for row in rows], "other": x[:, 0] == 0}
    for name, chosen in kinds.items():
        print(f"{name} layers, {len(errors[chosen])} rows: median error {np.median(errors[chosen]):.1%}")
    for table in np.unique(tables):
        out = tables == table
        own = ratios(~out)[out]
        median, total = np.median(abs(own - 1)), np.average(own, weights=times[out]) - 1
        print(f"{table} left out, {out.sum()} rows: median error {median:.1%}, error of the sum {total:+.0%}")


if __name__ == "__main__":
    main()
