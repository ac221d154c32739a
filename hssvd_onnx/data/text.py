"""Sentences as model inputs."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from hssvd_onnx.arrays import Feed
from hssvd_onnx.errors import DataError, one_line

DEFAULT_TOKENS = 128
_FIELDS = {"mask": "attention_mask", "type": "type_ids", "segment": "type_ids", "position": "positions", "": "ids"}


def read_lines(path: Path) -> Iterator[str]:
    """The lines that aren't blank."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for line in filter(None, map(str.strip, file)):
                if "\0" in line:
                    raise UnicodeError
                yield line
    except UnicodeError as error:
        raise DataError(f"{path} is not UTF-8 text") from error


def read_sentences(path: Path, source: Path, shapes: Mapping[str, tuple[int | str, ...] | None]) -> Iterator[Feed]:
    """A feed for each line. `source` is a `tokenizer.json`, or the folder that holds one."""
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(source / "tokenizer.json" if source.is_dir() else source))
    except Exception as error:  # the library raises nothing narrower
        raise DataError(f"can't read the tokenizer {source}: {one_line(error)}") from error
    if others := [name for name, shape in shapes.items() if shape is not None and len(shape) != 2]:
        raise DataError(f"sentences can't fill the input {others[0]!r}: give the feeds as .npz files")
    length = next((shape[1] for shape in shapes.values() if shape and isinstance(shape[1], int)), None)
    pad_id = (tokenizer.padding or {}).get("pad_id", tokenizer.token_to_id("<pad>") or 0)
    tokenizer.enable_truncation(length or DEFAULT_TOKENS)
    tokenizer.enable_padding(length=length, pad_id=pad_id)
    fields = {name: next(field for word, field in _FIELDS.items() if word in name.lower()) for name in shapes}
    for line in read_lines(path):
        tokens = tokenizer.encode(line)
        yield {
            name: np.array(range(len(tokens.ids)) if field == "positions" else getattr(tokens, field), np.int64)
            for name, field in fields.items()
        }
