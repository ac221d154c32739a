"""`sweep`: one calibration, and a model for each of many budgets."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onnx import ModelProto

from hssvd_onnx.api.optimize import describe
from hssvd_onnx.compression import stages
from hssvd_onnx.compression.context import make_context, read
from hssvd_onnx.compression.distillation import train
from hssvd_onnx.compression.methods import choose_method
from hssvd_onnx.compression.preparation import prepare_search
from hssvd_onnx.compression.quantization import choose_precisions
from hssvd_onnx.compression.smaller_pictures import smaller_picture
from hssvd_onnx.compression.working import WorkingModel
from hssvd_onnx.data.readers import Calibration
from hssvd_onnx.errors import BudgetError, UsageError, one_of
from hssvd_onnx.graph.io import ModelSource, model_files, save_model
from hssvd_onnx.options import (
    BUDGETS,
    CompressionOptions,
    FilePath,
    check_share,
)
from hssvd_onnx.reporting.schema import Point, Sweep
from hssvd_onnx.system.files import check_outputs, is_replaceable
from hssvd_onnx.system.keywords import takes
from hssvd_onnx.system.threads import limit_threads

_log = logging.getLogger(__name__)

SHARES = 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2


@dataclass(frozen=True)
class SweepArguments(CompressionOptions):
    model: ModelSource
    calibration: Calibration
    budget: str = field(default="flops", kw_only=True)
    shares: Sequence[float] = field(default=SHARES, kw_only=True)
    folder: FilePath | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("--budget", self.budget, BUDGETS)
        if self.calibration is None:
            raise UsageError("a sweep measures drift, so it needs sample inputs: give --calib")
        if not len(self.shares):
            raise UsageError("a sweep needs at least one share in --shares")
        for share in self.shares:
            check_share(self.budget, share)


@takes(SweepArguments)
def sweep(arguments: SweepArguments) -> Sweep:
    """Optimize a model for each of several budgets, and write each to `folder` if there is one."""
    return run(arguments)


def run(arguments: SweepArguments) -> Sweep:
    budget, shares = arguments.budget, sorted(set(arguments.shares), reverse=True)
    method = choose_method(arguments, budget)
    paths = _paths(arguments.model, Path(arguments.folder), budget, shares) if arguments.folder else {}
    points, within, advice = [], [], ""
    with limit_threads(arguments.threads):
        context = make_context(read(arguments.model, arguments.calibration, method), method)
        exact = choose_precisions(context, stages.rewrite_exactly(context, WorkingModel(context.original)))
        prepared = prepare_search(context, exact)
        prepared.search.hurry(budget, shares)
        for share in shares:
            try:
                is_needed = stages.needs_compression(context, exact, share)
                model = stages.compress(context, exact, prepared, share) if is_needed else exact
            except BudgetError as error:
                _log.info("no model at the share %g: %s", share, error)
                points.append(Point(share, None, None, str(error)))
                advice = advice or smaller_picture(context, share, None)
                continue
            stored = stages.store(context, train(context, model))
            result = describe(context, stored, in_sweep=True)
            advice = advice or smaller_picture(context, share, stored.graph)
            if paths:
                _save(result.model, paths[share])
            points.append(Point(share, result.report, str(paths[share]) if paths else None, ""))
            if context.gate.would_pass(stored.verdict):
                within.append(share)
    return Sweep(budget, points, min(within, default=None), [advice] if advice else [])


def _paths(model: ModelSource, folder: Path, budget: str, shares: Sequence[float]) -> dict[float, Path]:
    inputs = model_files(Path(model)) if isinstance(model, str | os.PathLike) else []
    paths = {share: folder / f"{inputs[0].stem if inputs else 'model'}-{budget}-{share:g}.onnx" for share in shares}
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if folder.is_dir():
        check_outputs(paths.values(), inputs)
    elif not (nearest.is_dir() and os.access(nearest, os.W_OK)):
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
