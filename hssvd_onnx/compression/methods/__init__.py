"""The values of `--method`. A new one is a module here, and a line in `METHODS`."""

from hssvd_onnx.compression.methods import auto, balf, hssvd, htt, kcpstack, quantize, svd, tucker
from hssvd_onnx.compression.methods.base import Method
from hssvd_onnx.errors import UsageError, one_of
from hssvd_onnx.options import CompressionOptions

__all__ = ["METHODS", "Method", "choose_method"]

METHODS: list[type[Method]] = [
    auto.Auto,
    auto.Factorize,
    auto.Narrow,
    quantize.QuantizeOnly,
    svd.Svd,
    balf.Balf,
    hssvd.Hssvd,
    kcpstack.Kcpstack,
    tucker.Tucker,
    tucker.TuckerPca,
    htt.Htt,
]


def choose_method(options: CompressionOptions, budget: str | None) -> Method:
    by_name = {method.name: method for method in METHODS}
    one_of("--method", options.method, by_name)
    given = {"ranks": options.ranks, "mse": options.mse, "alpha": options.alpha, "shortcut": options.shortcut or None}
    for name, value in (given | {"without": options.without or None}).items():
        takers = [method.name for method in METHODS if name in method.parameters]
        if value is not None and options.method not in takers:
            raise UsageError(f"--{name} needs --method {' or '.join(takers)}")
    return by_name[options.method](options, budget)
