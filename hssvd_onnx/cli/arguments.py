"""The options that commands share, in groups. Each group copies its values into a command's typed arguments."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from typer import Argument, Option

from hssvd_onnx.cli import plugins
from hssvd_onnx.cli.parsing import constants, numbers, pairs, shapes
from hssvd_onnx.errors import UsageError
from hssvd_onnx.system.files import cache_folder

if TYPE_CHECKING:
    from hssvd_onnx.options import ChangeOptions, CompressionOptions, CutOptions, DataOptions
    from hssvd_onnx.rknn.options import ExportOptions

Data = TypeVar("Data", bound="DataOptions")
Cut = TypeVar("Cut", bound="CutOptions")
Change = TypeVar("Change", bound="ChangeOptions")
Compression = TypeVar("Compression", bound="CompressionOptions")
Export = TypeVar("Export", bound="ExportOptions")


def _option(panel: str | None, text: str, metavar: str | None = None, *names: str) -> object:
    return Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


Model = Annotated[Path, Argument(help="An ONNX model.", show_default=False)]
Output = Annotated[Path, _option(None, "The file to write.", "FILE", "-o", "--output")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
Reports = Annotated[list[Path] | None, _option(None, "Write a .json report, or from optimize and sweep .html.", "FILE")]
InputShapes = Annotated[
    list[str] | None, _option("Data", "The shape of an input with dynamic axes.", "NAME=1,3,640,640")
]


@dataclass(frozen=True)
class DataFlags:
    calib: Annotated[
        Path | None, _option("Data", "Sample inputs: a folder, dataset.txt, .npy, .npz or sentences.", "DATA")
    ] = None
    input_shape: InputShapes = None
    output_kind: Annotated[
        list[str] | None, _option("Data", "What an output holds, where that can't be proved.", "NAME=KIND")
    ] = None
    state: Annotated[list[str] | None, _option("Data", "A streaming model's output that is fed back.", "OUT=IN")] = None
    fix: Annotated[list[str] | None, _option("Data", "An input that becomes a constant.", "NAME=VALUE")] = None
    preset: Annotated[str | None, _option("Data", "Image preprocessing.", "imagenet|ultralytics")] = None
    mean: Annotated[str | None, _option("Data", "The mean of each channel, from 0 to 255.", "R,G,B")] = None
    std: Annotated[str | None, _option("Data", "The deviation of each channel, from 0 to 255.", "R,G,B")] = None
    bgr: Annotated[bool, _option("Data", "The model takes blue first.", None, "--bgr")] = False
    resize: Annotated[str | None, _option("Data", "How images are fitted to the input.", "crop|stretch|letterbox")] = (
        None
    )
    tokenizer: Annotated[Path | None, _option("Data", "A tokenizer.json, for a file of sentences.", "FILE")] = None
    trust_data: Annotated[bool, _option("Data", "Use samples that seem wrong or repeated.", None, "--trust-data")] = (
        False
    )
    max_drift: Annotated[float | None, _option("Budget", "The most drift that any output may have.", "D")] = None
    threads: Annotated[int | None, _option(None, "Work on this many threads. By default, one for each core.", "N")] = (
        None
    )

    def into(self, options: Data) -> Data:
        from hssvd_onnx.data.images import Preprocessing

        mean = None if self.mean is None else numbers("--mean", self.mean, float)
        std = None if self.std is None else numbers("--std", self.std, float)
        return replace(
            options,
            input_shapes=shapes(self.input_shape),
            output_kinds=pairs("--output-kind", self.output_kind, "NAME=KIND"),
            states=pairs("--state", self.state, "OUT=IN"),
            fix=constants(self.fix),
            preprocessing=Preprocessing(self.preset, mean, std, self.bgr, self.resize, self.tokenizer),
            max_drift=self.max_drift,
            trust_data=self.trust_data,
            threads=self.threads,
        )


@dataclass(frozen=True)
class BudgetFlags:
    flops: Annotated[float | None, _option("Budget", "The share of MACs to keep.", "F")] = None
    size: Annotated[float | None, _option("Budget", "The share of parameters to keep.", "F")] = None
    latency: Annotated[float | None, _option("Budget", "The share of time on the target to keep.", "F")] = None


@dataclass(frozen=True)
class TargetFlags:
    target: Annotated[
        str | None, _option("Target", "cpu, rk3588 or FILE.py:NAME; export takes other chips too.", "NAME")
    ] = None
    dtype: Annotated[
        str | None, _option("Target", "i8 quantizes. By default, only on an NPU and with --calib.", "i8|fp")
    ] = None

    def into(self, options: Compression, default: str = "cpu") -> Compression:
        return replace(options, target=plugins.target(self.target or default), dtype=self.dtype)


@dataclass(frozen=True)
class CutFlags:
    outputs: Annotated[list[str] | None, _option("Target", "Cut the graph at these tensors.", "NAME...")] = None
    head: Annotated[str, _option("Target", "raw cuts a YOLO detector to the model zoo's layout.", "keep|raw")] = "keep"

    def into(self, options: Cut) -> Cut:
        return replace(options, outputs=self.outputs or (), head=self.head)


@dataclass(frozen=True)
class ChangeFlags:
    skip: Annotated[list[str] | None, _option("Method", "Leave these layers alone.", "GLOB")] = None
    only: Annotated[list[str] | None, _option("Method", "Change only these layers.", "GLOB")] = None
    seed: Annotated[int, _option("Method", "Seeds every random choice. It is 0 by default.", "N")] = 0
    labels: Annotated[Path | None, _option("Data", "A label for each sample, to train on.", "FILE.npy")] = None

    def into(self, options: Change) -> Change:
        return replace(options, skip=self.skip or (), only=self.only or (), seed=self.seed, labels=self.labels)


@dataclass(frozen=True)
class MethodFlags:
    method: Annotated[
        str, _option("Method", "auto, or another in docs/methods.md, such as narrow or hssvd.", "NAME")
    ] = "auto"
    without: Annotated[
        str | None,
        _option("Method", "Axes to leave alone: rank, width, activations, tokens, resolution, depth.", "NAME,..."),
    ] = None
    ranks: Annotated[str | None, _option("Method", "Ranks for hssvd, kcpstack or htt.", "R,RA,RB")] = None
    mse: Annotated[float | None, _option("Method", "For hssvd, the mean squared error of each weight.", "E")] = None
    alpha: Annotated[float | None, _option("Method", "For htt, the share of outputs that stays dense: 0.25.", "F")] = (
        None
    )
    shortcut: Annotated[
        bool, _option("Method", "For kcpstack, put a shortcut around each pair.", None, "--shortcut")
    ] = False
    passes: Annotated[list[str] | None, _option("Method", "A pass of your own.", "FILE.py:NAME", "--pass")] = None
    finetune: Annotated[str | None, _option("Method", "Then train for at most this long.", "10m")] = None
    weights: Annotated[str, _option("Method", "How weights are stored. It is fp16 by default.", "fp16|keep")] = "fp16"
    evaluate: Annotated[
        str | None, _option("Budget", "Your own metric of a model; higher is better.", "FILE.py:NAME", "--eval")
    ] = None
    max_drop: Annotated[float | None, _option("Budget", "The most that your metric may fall.", "D")] = None
    provider: Annotated[str, _option("Data", "Where onnxruntime gathers the statistics.", "cpu|cuda")] = "cpu"
    cache: Annotated[
        bool, Option(help="Reuse statistics between runs.", envvar="HSSVD_CACHE", rich_help_panel="Data")
    ] = True

    def into(self, options: Compression) -> Compression:
        return replace(
            options,
            method=self.method,
            without=() if self.without is None else [name.strip() for name in self.without.split(",")],
            ranks=None if self.ranks is None else numbers("--ranks", self.ranks, int),
            mse=self.mse,
            alpha=self.alpha,
            shortcut=self.shortcut,
            rewrites=[plugins.rewrite(text) for text in self.passes or ()],
            finetune=self.finetune,
            weights=self.weights,
            evaluate=plugins.metric(self.evaluate) if self.evaluate else None,
            max_drop=self.max_drop,
            provider=self.provider,
            cache=cache_folder() / "statistics" if self.cache else None,
        )


@dataclass(frozen=True)
class RknnFlags:
    algorithm: Annotated[
        str | None,
        _option(
            "RKNN", "Quantize with this algorithm of the toolkit's, in place of ours.", "normal|mmse|kl_divergence"
        ),
    ] = None
    meta: Annotated[list[str] | None, _option("RKNN", "Add to the model's custom_string.", "K=V")] = None
    simulate: Annotated[
        tuple[Path, Path] | None, _option("RKNN", "Run these samples through the build's simulator.", "IN OUT.npz")
    ] = None
    rknn_python: Annotated[str | None, _option("RKNN", "An interpreter that has rknn-toolkit2.", "PATH")] = None
    toolkit_version: Annotated[str | None, _option("RKNN", "The release of rknn-toolkit2 to use.", "VERSION")] = None

    def into(self, options: Export, target: TargetFlags) -> Export:
        import onnxruntime

        onnxruntime.set_default_logger_severity(3)  # constant folding starts sessions whose warnings we can't reach
        return replace(
            options,
            target=target.target or "rk3588",
            dtype=target.dtype,
            algorithm=self.algorithm,
            meta=pairs("--meta", self.meta, "K=V"),
            simulate=self.simulate,
            rknn_python=self.rknn_python,
            toolkit_version=self.toolkit_version,
        )

    def check_unused(self, output: Path) -> None:
        if given := [name for name, value in vars(self).items() if value]:
            raise UsageError(f"--{given[0].replace('_', '-')} applies to a .rknn output, and this one is {output.name}")
