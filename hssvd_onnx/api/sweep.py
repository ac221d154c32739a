"""`sweep`: one calibration, and a model for each of many budgets."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnx import ModelProto

from hssvd_onnx.api import optimize
from hssvd_onnx.compression.job import Job, reference_for
from hssvd_onnx.data.readers import Calibration
from hssvd_onnx.drift.results import excess
from hssvd_onnx.errors import BudgetError, UsageError, one_of
from hssvd_onnx.graph.io import ModelSource, model_files, save_model
from hssvd_onnx.options import OptimizeOptions
from hssvd_onnx.reporting.schema import Point, Report, Sweep
from hssvd_onnx.system.files import check_outputs, is_replaceable
from hssvd_onnx.system.progress import Progress, silent

_log = logging.getLogger(__name__)

SHARES = 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2
_BUDGETS = "flops", "size", "latency"


def sweep(
    model: ModelSource,
    calibration: Calibration,
    *,
    budget: str = "flops",
    shares: Sequence[float] = SHARES,
    folder: str | os.PathLike[str] | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Sweep:
    """Each model is written to `folder`, if there is one. `options` are those of `optimize`, without a budget."""
    one_of("--budget", budget, _BUDGETS)
    if calibration is None:
        raise UsageError("a sweep measures drift, so it needs sample inputs: give --calib")
    if not shares or any(options.get(name) for name in _BUDGETS):
        raise UsageError("a sweep takes its budgets from --budget and --shares")
    each = {share: OptimizeOptions(**{**options, budget: share}) for share in sorted(shares, reverse=True)}
    paths = _paths(model, Path(folder), budget, shares) if folder else {}
    job = Job(reference_for(model, calibration, each[min(shares)], progress), each[min(shares)], progress)
    job.search.hurry(budget, shares, job.original)
    points = []
    for share, chosen in each.items():
        try:
            result = optimize.run(job, chosen, strict=False)
        except BudgetError as error:
            _log.info("no model at the share %g: %s", share, error)
            points.append(Point(share, None, None, str(error)))
            continue
        if paths:
            _save(result.model, paths[share])
        points.append(Point(share, result.report, str(paths[share]) if paths else None, ""))
    within = [point.share for point in points if point.report and _is_within(point.report, job.options)]
    return Sweep(budget, points, min(within, default=None))


def _paths(model: ModelSource, folder: Path, budget: str, shares: Sequence[float]) -> dict[float, Path]:
    inputs = model_files(Path(model)) if isinstance(model, str | os.PathLike) else []
    paths = {share: folder / f"{inputs[0].stem if inputs else 'model'}-{budget}-{share:g}.onnx" for share in shares}
    if folder.is_dir():
        check_outputs(paths.values(), inputs)
    elif not (nearest := next(path for path in (folder, *folder.parents) if path.exists())).is_dir() or not os.access(
        nearest, os.W_OK
    ):
        raise UsageError(f"can't make the folder {folder}: {nearest} is not a writable folder")
    for path in paths.values():
        _check_ours(path)
    return paths


def _check_ours(path: Path) -> None:
    if not is_replaceable(path):
        raise UsageError(f"a model would replace {path}, which hssvd-onnx didn't write: move it, or change -o")


def _save(model: ModelProto, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"can't make the folder {path.parent}: {error.strerror}") from error
    _check_ours(path)  # again, since the work may have taken long
    save_model(model, path, sign=True)


def _is_within(report: Report, options: OptimizeOptions) -> bool:
    dropped = (report.score_before or 0) - (report.score_after or 0)
    if options.max_drop and dropped > options.max_drop:
        return False
    return excess(report.outputs) <= 1 or bool(options.max_drop and not options.max_drift)
