"""Rules for the source that no linter checks."""

import ast
from pathlib import Path

import hssvd_onnx

PACKAGE = Path(hssvd_onnx.__file__).parent


def test_no_error_is_swallowed_without_a_line():
    silent = []
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            is_handled = isinstance(node, ast.ExceptHandler) and any(
                isinstance(x, ast.Raise) or getattr(x, "id", "") in ("_log", "say") for x in ast.walk(node)
            )
            if getattr(node, "id", "") == "suppress" or (isinstance(node, ast.ExceptHandler) and not is_handled):
                silent.append(f"{path.name}:{node.lineno}")
    assert not silent
