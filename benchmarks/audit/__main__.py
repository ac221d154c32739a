"""Set the accuracy gate's verdict beside the true loss, for default runs on small models of many tasks.

    python benchmarks/audit [NAME...] [--quick] [--seeds 3] [--models FOLDER]

Each model is trained from a fixed seed, optimized from unlabelled samples with no options, and scored on fresh labelled
data. It exits with 1 if a run loses over 1.5 points, or if under two thirds of the runs shrink. It needs PyTorch,
and Fashion-MNIST (`apt install dataset-fashion-mnist`).
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import hssvd_onnx  # before onnxruntime, whose telemetry it turns off

# isort: split
import garments
import numpy as np
import onnx
import onnxruntime as ort
import scenes
import tables
import torch
from task import Task

from hssvd_onnx.drift.results import worst

MOST_LOSS, LEAST_SHRINKING, SHRUNK = 1.5, 2 / 3, 0.95
TASKS = {task.name: task for task in (*garments.TASKS, *tables.TASKS, *scenes.TASKS)}


def trained(task: Task, folder: Path | None) -> onnx.ModelProto:
    if folder and (path := folder / f"{task.name}.onnx").exists():
        return onnx.load(path)
    torch.manual_seed(0)
    model = task.model()
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(model, path)
    return model


def score(task: Task, model: onnx.ModelProto) -> float:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    return task.score(
        partial(ort.InferenceSession(model.SerializeToString(), options).run, None), np.random.default_rng(2**31)
    )


def audit(task: Task, model: onnx.ModelProto, before: float, seed: int) -> tuple[float, float]:
    """Print one run's row. Returns the points lost and the share of the MACs kept."""
    cells = [task.name, task.trigger, f"{task.metric} {before:.1f}"]
    try:
        result, report = hssvd_onnx.optimize(
            model, task.calibration(np.random.default_rng(seed + 1)), weights="fp16", seed=seed
        )
    except hssvd_onnx.DataError:
        lost, kept, cells = 0.0, 1.0, [*cells, "refused", "", ""]
    else:
        lost, kept, drift = before - score(task, result), report.after.macs / report.before.macs, worst(report.outputs)
        cells += [f"{drift.kind}, {drift.upper / drift.limit:.0%}", f"{kept:.0%}", f"{lost:.2f}"]
    print("|", " | ".join(cells), "|", flush=True)
    return lost, kept


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(TASKS))
    parser.add_argument("--quick", action="store_true", help="only the part that CI runs")
    parser.add_argument("--seeds", type=int, default=1, help="how many draws of the samples to try")
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="keep the trained models here, and reuse them")
    args = parser.parse_args()
    print("| Task | Trigger | Original | Kind, and share of its limit | MACs kept | Points lost |\n|" + " --- |" * 6)
    results = []
    for task in (TASKS[name] for name in args.names or TASKS if TASKS[name].quick or not args.quick):
        before = score(task, model := trained(task, args.models))
        results += [audit(task, model, before, seed) for seed in range(args.seeds)]
    lost, kept = np.array(results).T
    print(f"\n{len(lost)} runs: the worst lost {lost.max():.2f} points, and {(kept < SHRUNK).sum()} shrank")
    needed = 0.5 if args.quick else LEAST_SHRINKING  # the quick part has more than its share of refusals
    sys.exit(bool(lost.max() > MOST_LOSS or (not args.names and (kept < SHRUNK).mean() < needed)))


if __name__ == "__main__":
    main()
