"""Estimate whole int8 models on the RK3588, beside the times that Rockchip's model zoo lists.

    pip install ultralytics
    python benchmarks/rk3588_models.py models.csv FOLDER

FOLDER holds a MobileNetV2 as mobilenetv2-12.onnx and a ResNet-50 as resnet50-v2-7.onnx. The detectors are rebuilt there
with random weights. Columns: model, latency_ms, source.
"""

import csv
import os
import sys
from pathlib import Path

from hssvd_onnx.analysis.detection_heads import cut
from hssvd_onnx.analysis.model import analyze
from hssvd_onnx.graph.io import load_graph
from hssvd_onnx.graph.trace import synthetic_feed
from hssvd_onnx.targets.rk3588 import Rk3588

CLASSIFIERS = ["mobilenetv2-12", "resnet50-v2-7"]
DETECTORS = ["yolov5s_relu", *(f"yolo{version}{size}" for version in ("v5", "v8", "11") for size in "nsm")]


def build(name: str, path: Path) -> None:
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(path.parent)}
    import torch
    from ultralytics import settings
    from ultralytics.nn.tasks import DetectionModel

    class AnchorHead(torch.nn.ModuleList):
        """YOLOv5's own, which the package no longer has."""

        def forward(self, maps: list[torch.Tensor]) -> list[torch.Tensor]:
            return [layer(x) for layer, x in zip(self, maps, strict=True)]

    settings.update(sync=False)
    model = DetectionModel(f"{name.removesuffix('_relu')}.yaml", verbose=False)
    old = model.model[-1]
    old.export, old.format = True, "onnx"
    if name.startswith("yolov5"):
        model.model[-1] = AnchorHead(torch.nn.Conv2d(x[0].conv.in_channels, 255, 1) for x in old.cv2)
        model.model[-1].f, model.model[-1].i = old.f, old.i
        stem = model.model[0]  # the zoo's gathers pixels first
        gather = torch.nn.Conv2d(3, 12, 2, 2)
        stem.conv = torch.nn.Sequential(gather, torch.nn.Conv2d(12, stem.conv.out_channels, 3, padding=1))
    for module in list(model.modules()) if name.endswith("_relu") else ():
        if hasattr(module, "act"):
            module.act = torch.nn.ReLU()
    torch.onnx.export(model.eval(), torch.rand(1, 3, 640, 640), path, opset_version=17, dynamo=False)


def estimates(name: str, folder: Path) -> list[float]:
    """Milliseconds on one core, and on three."""
    path = folder / f"{name}.onnx"
    if name not in CLASSIFIERS and not path.exists():
        build(name, path)
    graph = cut(load_graph(path), [], "keep" if name in CLASSIFIERS else "raw", {})
    ops = analyze(graph, synthetic_feed(graph, {}), Rk3588()).ops.values()
    return [sum(Rk3588(cores=cores).time(op) for op in ops) / 1000 for cores in (1, 3)]


def main() -> None:
    with Path(sys.argv[1]).open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if "rknn_model_zoo README" in row["source"]]
    published, folder = {row["model"]: row["latency_ms"] for row in rows}, Path(sys.argv[2])
    for name in (*CLASSIFIERS, *DETECTORS):
        measured, (one, _) = float(published[name]), estimates(name, folder)
        print(f"{name}: published {measured:.2f} ms, estimated {one:.2f} ms ({one / measured - 1:+.0%})")
    for name in ("yolov8n", "yolov8n_relu"):
        one, three = estimates(name, folder)
        print(f"{name}: an estimated {one:.2f} ms on one core, and {three:.2f} ms on three")


if __name__ == "__main__":
    main()
