"""Fit the RK3588 time model to a CSV of per-layer timings from boards, and test it on tables left out of the fit.

    python benchmarks/fit_rk3588.py layers.csv [MODEL.onnx MICROSECONDS]

Boards time layers in profiling mode, which inflates the charge for each. A model with static shapes, and the time that
it took as a whole, gives the true charge.

Columns: table, quality, op_type, cout, hout, wout, npu_cycles, ddr_cycles, time_us. Only rows of good quality are used.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from scipy.optimize import nnls

from hssvd_onnx.analysis.model import analyze
from hssvd_onnx.graph.io import load_graph
from hssvd_onnx.graph.trace import synthetic_feed
from hssvd_onnx.targets.rk3588 import LAYER_US, Rk3588

TERMS = ("layer", "NPU cycle", "DDR cycle", "value through a lookup-table activation")


def terms(row: dict[str, str]) -> list[float]:
    looked_up = any(name in row["op_type"] for name in ("Swish", "Sigmoid", "Gelu"))
    values = np.prod([int(row[key]) for key in ("cout", "hout", "wout")])
    return [1, float(row["npu_cycles"]), float(row["ddr_cycles"]), values * looked_up]


def fit(x: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Non-negative least squares on relative errors."""
    return nnls(x / times[:, None], np.ones(len(times)))[0]


def charge(path: str, measured: float) -> float:
    graph, npu = load_graph(path), Rk3588("i8")
    times = np.array([npu.time(op) for op in analyze(graph, synthetic_feed(graph, {}), npu).ops.values()])
    return LAYER_US + (measured - times.sum()) / np.count_nonzero(times)


def main() -> None:
    with Path(sys.argv[1]).open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["quality"].startswith("good")]
    x, times = np.array([terms(row) for row in rows]), np.array([float(row["time_us"]) for row in rows])
    tables, coefficients = np.array([row["table"] for row in rows]), fit(x, times)
    for name, value in zip(TERMS, coefficients, strict=True):
        print(f"{value:.3g} µs for each {name}")
    print(f"all {len(rows)} rows: median error {np.median(abs(x @ coefficients / times - 1)):.0%}")
    for table in np.unique(tables):
        out = tables == table
        predicted = x[out] @ fit(x[~out], times[~out])
        errors = np.median(abs(predicted / times[out] - 1)), predicted.sum() / times[out].sum() - 1
        print(f"{table} left out, {out.sum()} rows: median error {errors[0]:.0%}, error of the sum {errors[1]:+.0%}")
    if sys.argv[2:]:
        print(f"{charge(sys.argv[2], float(sys.argv[3])):.2g} µs for each layer, outside profiling mode")


if __name__ == "__main__":
    main()
