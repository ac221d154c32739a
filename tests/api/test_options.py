"""The command line, the Python API and the docs have the same options."""

import inspect
import logging
import re
import threading
import typing
from pathlib import Path

import pytest
import typer
from graphs import SAMPLES, feeds, mlp
from threadpoolctl import threadpool_info

import hssvd_onnx
from hssvd_onnx import UsageError, passes
from hssvd_onnx.cli.commands import app
from hssvd_onnx.compression.methods import METHODS
from hssvd_onnx.graph.runtime import Session

DOCS = SAMPLES.parent / "docs"
COMMANDS = typer.main.get_command(app).commands
KEYWORDS = {
    "--calib": "calibration",
    "--input-shape": "input_shapes",
    "--output-kind": "output_kinds",
    "--state": "states",
    "--eval": "evaluate",
    "--pass": "rewrites",
    **dict.fromkeys(("--preset", "--mean", "--std", "--bgr", "--resize", "--tokenizer"), "preprocessing"),
}
"""Those that aren't their flag's name."""
OF_THE_TERMINAL = {"--verbose", "--json", "--report", "--output"}
OF_PYTHON = {"progress", "checkpoint", "output", "folder"}


def flags(command):
    return {max(parameter.opts, key=len) for parameter in COMMANDS[command].params}


def keywords(command):
    return inspect.signature(getattr(hssvd_onnx, command)).parameters


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_and_its_function_take_the_same_options(command):
    shared = flags(command) - OF_THE_TERMINAL
    if command == "optimize":  # in Python, `export` builds the .rknn
        shared -= flags("export") - flags("sweep")
    assert {KEYWORDS.get(x, x.lstrip("-").replace("-", "_")) for x in shared} == keywords(command).keys() - OF_PYTHON


def test_the_docs_list_each_keyword_with_the_functions_that_take_it():
    documented = {command: set() for command in COMMANDS}
    for section in (DOCS / "api.md").read_text("utf-8").split("\n### ")[1:]:
        taken_by = re.search(r"Taken by (.*?)\.", section, re.DOTALL)
        for command in re.findall(r"`(\w+)`", taken_by[1]) if taken_by else ():
            documented[command].update(re.findall(r"(?m)^\| `(\w+)` \|", section.split("\n## ")[0]))
    for command, names in documented.items():
        assert names == {name for name, x in keywords(command).items() if x.kind == x.KEYWORD_ONLY}, command


def test_the_docs_describe_every_flag_and_method_and_no_others():
    pages = "".join(page.read_text("utf-8") for page in DOCS.glob("*.md") if page.stem != "architecture")
    real = {x for c in COMMANDS.values() for p in c.params for x in (*p.opts, *p.secondary_opts) if x.startswith("--")}
    of_other_programs = {"--help", "--seeds", "--arm", "--no-deps"}
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", pages)) - of_other_programs == real
    methods = (DOCS / "methods.md").read_text("utf-8").split("\n## ")[0]
    rows = "".join(re.findall(r"(?m)^\| (.*?) \|", methods)[2:])
    assert set(re.findall(r"`(.*?)`", rows)) == {method.name for method in METHODS}


@pytest.mark.parametrize(
    "function", [*(getattr(hssvd_onnx, name) for name in COMMANDS), passes.narrow, passes.narrow.run]
)
def test_every_parameter_is_named_and_typed(function):
    for parameter in inspect.signature(function).parameters.values():
        assert parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        assert parameter.annotation not in (parameter.empty, typing.Any)


def test_every_name_that_is_exported_exists():
    assert all(getattr(hssvd_onnx, name).__name__ == name for name in hssvd_onnx.__all__)


@pytest.mark.parametrize(
    ("function", "options", "meant"),
    [
        (hssvd_onnx.optimize, {"flop": 0.5}, "flops"),
        (hssvd_onnx.optimize, {"method": "hsvd"}, "hssvd"),
        (hssvd_onnx.inspect, {"input_shape": {}}, "input_shapes"),
        (passes.factorize, {"max_drfit": 0.1}, "max_drift"),
    ],
)
def test_a_typo_is_named_with_its_nearest_match(function, options, meant):
    with pytest.raises(UsageError, match=f"did you mean '{meant}'"):
        function(mlp(), **options)


def test_one_thread_is_all_that_works_when_one_is_allowed(monkeypatch):
    workers, pools, real = set(), set(), Session.__call__
    usual = [pool["num_threads"] for pool in threadpool_info()]

    def spy(session, feed):
        workers.add(threading.current_thread())
        return real(session, feed)

    def progress(*_):
        pools.update(pool["num_threads"] for pool in threadpool_info())

    monkeypatch.setattr(Session, "__call__", spy)
    hssvd_onnx.optimize(mlp(), feeds(40, x=(1, 64)), size=0.5, threads=1, progress=progress)
    assert (workers, pools) == ({threading.current_thread()}, {1})
    assert [pool["num_threads"] for pool in threadpool_info()] == usual


def test_verbose_logs_steps_and_then_layers_with_names_as_text(cli):
    proto = mlp()
    proto.graph.node[0].name = "\x1b[2Jfirst"
    Path("m.onnx").write_bytes(proto.SerializeToString())
    quiet, steps, layers = (cli("optimize", "m.onnx", "-o", "out.onnx", *more)[2] for more in ([], ["-v"], ["-vv"]))
    assert quiet == ""
    assert "weights in float16" in steps
    assert "split_low_rank leaves" not in steps
    assert r"split_low_rank leaves \x1b[2Jfirst" in layers
    assert not logging.getLogger("hssvd_onnx").handlers
