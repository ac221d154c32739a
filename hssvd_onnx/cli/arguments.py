"""The options that several commands share, and their parsing."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

from hssvd_onnx.cli.plugins import load
from hssvd_onnx.errors import UsageError
from hssvd_onnx.system.files import cache_folder

T = TypeVar("T")


def _option(panel: str, text: str, metavar: str | None = None, *names: str) -> Any:
    return Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


Model = Annotated[Path, Argument(help="An ONNX model.", show_default=False)]
Json = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
Reports = Annotated[list[Path] | None, Option("--report", metavar="FILE.json", help="Write a report.")]
Pages = Annotated[list[Path] | None, Option("--report", metavar="FILE.html|FILE.json", help="Write a report.")]
Skip = Annotated[list[str] | None, Option(help="Leave these layers alone.", metavar="GLOB")]
Only = Annotated[list[str] | None, Option(help="Change only these layers.", metavar="GLOB")]
Weights = Annotated[str, Option(help="How weights are stored.", metavar="fp16|keep")]
Passes = Annotated[list[str] | None, Option("--pass", help="An exact pass of your own.", metavar="FILE.py:NAME")]

Calib = Annotated[
    Path | None, _option("Data", "Sample inputs: a folder, dataset.txt, .npy, .npz or sentences.", "DATA")
]
InputShapes = Annotated[
    list[str] | None, _option("Data", "The shape of an input with dynamic axes.", "NAME=1,3,640,640")
]
OutputKinds = Annotated[
    list[str] | None, _option("Data", "What an output holds, where that can't be proved.", "NAME=KIND")
]
States = Annotated[list[str] | None, _option("Data", "A streaming model's output that is fed back.", "OUT=IN")]
Preset = Annotated[str | None, _option("Data", "Image preprocessing.", "imagenet|ultralytics")]
Mean = Annotated[str | None, _option("Data", "The mean of each channel, from 0 to 255.", "R,G,B")]
Std = Annotated[str | None, _option("Data", "The deviation of each channel, from 0 to 255.", "R,G,B")]
Bgr = Annotated[bool, _option("Data", "The model takes blue first.", None, "--bgr")]
Resize = Annotated[str | None, _option("Data", "How images are fitted to the input.", "crop|stretch|letterbox")]
Tokenizer = Annotated[Path | None, _option("Data", "A tokenizer.json, for a file of sentences.", "FILE")]
TrustData = Annotated[bool, _option("Data", "Use samples that seem wrong or repeated.", None, "--trust-data")]
Labels = Annotated[Path | None, _option("Data", "A label for each sample, to train on.", "FILE.npy")]
Provider = Annotated[str, _option("Data", "Where onnxruntime gathers the statistics.", "cpu|cuda")]
Cache = Annotated[bool, Option(help="Reuse statistics between runs.", envvar="HSSVD_CACHE", rich_help_panel="Data")]

Flops = Annotated[float | None, _option("Budget", "The share of MACs to keep.", "F")]
Size = Annotated[float | None, _option("Budget", "The share of parameters to keep.", "F")]
Latency = Annotated[float | None, _option("Budget", "The share of time on the target to keep.", "F")]
MaxDrift = Annotated[float | None, _option("Budget", "The most drift that any output may have.", "D")]
Eval = Annotated[
    str | None, _option("Budget", "Your own metric of a model; higher is better.", "FILE.py:NAME", "--eval")
]
MaxDrop = Annotated[float | None, _option("Budget", "The most that your metric may fall.", "D")]

Method = Annotated[
    str, _option("Method", "auto, factorize, narrow, svd, balf, hssvd, kcpstack, tucker, tucker-pca or htt.", "NAME")
]
Ranks = Annotated[str | None, _option("Method", "Ranks for hssvd, kcpstack or htt.", "R,RA,RB")]
Mse = Annotated[float | None, _option("Method", "For hssvd, the mean squared error of each weight.", "E")]
Alpha = Annotated[float | None, _option("Method", "For htt, the share of outputs that stays dense: 0.25.", "F")]
Shortcut = Annotated[bool, _option("Method", "For kcpstack, put a shortcut around each pair.", None, "--shortcut")]
Finetune = Annotated[str | None, _option("Method", "Then train for at most this long.", "10m")]

Target = Annotated[str | None, _option("Target", "cpu, rk3588 or FILE.py:NAME; export takes other chips too.", "NAME")]
Dtype = Annotated[str | None, _option("Target", "What the NPU computes in: i8 for images with data, else fp.", "i8|fp")]
Outputs = Annotated[list[str] | None, _option("Target", "Cut the graph at these tensors.", "NAME...")]
Head = Annotated[str, _option("Target", "raw cuts a YOLO detector to the model zoo's layout.", "keep|raw")]

Algorithm = Annotated[str | None, _option("RKNN", "The quantization algorithm.", "normal|mmse|kl_divergence")]
Meta = Annotated[list[str] | None, _option("RKNN", "Add to the model's custom_string.", "K=V")]
RknnPython = Annotated[str | None, _option("RKNN", "An interpreter that has rknn-toolkit2.", "PATH")]
ToolkitVersion = Annotated[str | None, _option("RKNN", "The release of rknn-toolkit2 to use.", "VERSION")]
Device = Annotated[str | None, _option("RKNN", "Also time each layer on this attached board.", "ID")]


def numbers(option: str, text: str, kind: Callable[[str], T]) -> tuple[T, ...]:
    try:
        return tuple(map(kind, text.strip("[]()").replace("x", ",").replace(",", " ").split() or [""]))
    except ValueError:
        raise UsageError(f"{option} takes numbers with commas between them, not {text!r}") from None


def pairs(option: str, texts: Sequence[str] | None, form: str) -> dict[str, str]:
    if wrong := [text for text in texts or () if "=" not in text]:
        raise UsageError(f"{option} takes {form}, not {wrong[0]!r}")
    return {name: value for name, _, value in (text.partition("=") for text in texts or ())}


def shapes(texts: Sequence[str] | None) -> dict[str, tuple[int, ...]]:
    given = pairs("--input-shape", texts, "NAME=1,3,640,640")
    return {name: numbers("--input-shape", text, int) for name, text in given.items()}


def data_options(given: dict[str, Any]) -> dict[str, Any]:
    """The fields of `DataOptions`, from a command's parameters."""
    from hssvd_onnx.data.images import Preprocessing

    mean, std = (None if given[name] is None else numbers(f"--{name}", given[name], float) for name in ("mean", "std"))
    return {
        "input_shapes": shapes(given["input_shape"]),
        "output_kinds": pairs("--output-kind", given["output_kind"], "NAME=KIND"),
        "states": pairs("--state", given["state"], "OUT=IN"),
        "preprocessing": Preprocessing(given["preset"], mean, std, given["bgr"], given["resize"], given["tokenizer"]),
        "max_drift": given["max_drift"],
        "trust_data": given["trust_data"],
    }


def target(text: str | None) -> Any:
    return load("--target", text) if text and ":" in text else text or "cpu"


def optimize_options(given: dict[str, Any]) -> dict[str, Any]:
    """The fields of `OptimizeOptions`, from those of a command's parameters that it has."""
    plain = "flops size latency dtype method weights head seed finetune labels mse alpha shortcut max_drop provider"
    return data_options(given) | {
        **{name: given[name] for name in plain.split() if name in given},
        **{name: given[name] or () for name in ("skip", "only", "outputs")},
        "target": target(given["target"]),
        "ranks": None if given["ranks"] is None else numbers("--ranks", given["ranks"], int),
        "evaluate": load("--eval", given["evaluate"]) if given["evaluate"] else None,
        "rewrites": [load("--pass", text) for text in given["passes"] or ()],
        "cache": cache_folder() / "statistics" if given["cache"] else None,
    }


def spread_outputs(arguments: Sequence[str]) -> list[str]:
    """`--outputs a b` as `--outputs a --outputs b`, which is all that the parser takes."""
    result: list[str] = []
    listing = False
    for argument in arguments:
        listing = argument == "--outputs" if argument.startswith("-") else listing
        result += ["--outputs", argument] if listing and "--outputs" not in (argument, *result[-1:]) else [argument]
    return result
