"""What code on the board needs to know about a model, in the forms that sherpa-onnx and Ultralytics read."""

import ast
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from hssvd_onnx.errors import UsageError, one_line
from hssvd_onnx.system.files import is_replaceable

_log = logging.getLogger(__name__)

CUSTOM_STRING_BYTES = 1023
_PARSED = ("names", "imgsz", "stride", "batch", "kpt_shape", "args", "channels", "end2end", "fixed_inputs")


def custom_string(stored: Mapping[str, str], given: Mapping[str, str]) -> tuple[str, list[str]]:
    """`key=value;…`, and the model's own keys that had to be left out. Those that the user gave must all fit."""

    def entry(key: str, value: str) -> str | None:
        return None if not key or {";", "=", "\0"} & set(key + value) else f"{key}={value}"

    def fits(entries: Mapping[str, str]) -> bool:
        return len(";".join(entries.values()).encode()) <= CUSTOM_STRING_BYTES

    kept = {key: text for key, value in given.items() if (text := entry(key, value))}
    if len(kept) < len(given) or not fits(kept):
        raise UsageError(
            f"--meta can't hold ';' or a second '=', and all of it must fit in {CUSTOM_STRING_BYTES} bytes"
        )
    for key, value in sorted(stored.items(), key=lambda item: len(item[1])):
        if key not in kept and (text := entry(key, value)) and fits(kept | {key: text}):
            kept[key] = text
    return ";".join(kept[key] for key in {**stored, **given} if key in kept), [key for key in stored if key not in kept]


def metadata_path(output: Path) -> Path:
    """Ultralytics reads `metadata.yaml`, but one that we didn't write for this same file is not ours to replace."""
    heading = metadata_heading(output).encode()
    for path in (output.with_name("metadata.yaml"), output.with_suffix(".metadata.yaml")):
        content = path.read_bytes() if path.is_file() else heading
        is_unsigned = path.is_file() and content.startswith(heading) and b"sha256" not in content  # as in release 0.1
        if is_unsigned or (is_replaceable(path) and content.startswith(heading)):
            return path
    raise UsageError(f"the metadata would replace {path}, which hssvd-onnx didn't write: move it, or change -o")


def metadata_heading(output: Path) -> str:
    return f"# Written by hssvd-onnx for {output.name!a}\n"


def metadata_yaml(metadata: Mapping[str, str], deployment: Mapping[str, Any], image_size: list[int] | None) -> str:
    entries: dict[str, Any] = {key: _parsed(value) if key in _PARSED else value for key, value in metadata.items()}
    if image_size:
        entries["imgsz"] = image_size
    return yaml.safe_dump(
        entries | {"batch": deployment["inputs"][0]["shape"][0], "rknn": dict(deployment)},
        sort_keys=False,
        allow_unicode=True,
    )


def _parsed(text: str) -> Any:
    """Ultralytics stores Python literals in ONNX, and expects their values in YAML."""
    try:
        value = ast.literal_eval(text)
        yaml.safe_dump(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, yaml.YAMLError) as error:
        _log.info("a metadata value is not a Python literal, and stays text: %s", one_line(error))
        return text
    return value
