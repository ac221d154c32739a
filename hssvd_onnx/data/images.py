"""Image files as model inputs."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from hssvd_onnx.arrays import Array
from hssvd_onnx.errors import DataError, UsageError, one_line, one_of

SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}
RESIZES = ("crop", "stretch", "letterbox")
MAX_PIXELS = 80_000_000


@dataclass(frozen=True)
class Preprocessing:
    """How files become inputs. `mean` and `std` are on the 0–255 scale, in the model's order of channels."""

    preset: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    bgr: bool = False
    resize: str | None = None
    tokenizer: str | Path | None = None

    def resolved(self) -> "Preprocessing":
        """With the preset's values wherever none was given."""
        if self.preset is not None:
            one_of("--preset", self.preset, _PRESETS)
        if self.resize is not None:
            one_of("--resize", self.resize, RESIZES)
        if not np.isfinite([*(self.mean or ()), *(self.std or ())]).all() or min(self.std or (1,)) <= 0:
            raise UsageError("--mean must be finite, and --std finite and positive")
        preset = _PRESETS.get(self.preset or "", Preprocessing(resize="stretch"))
        return replace(
            self, mean=self.mean or preset.mean, std=self.std or preset.std, resize=self.resize or preset.resize
        )

    def check_used(self, read_from: Collection[str], exporting: bool) -> None:
        """Refuse options that nothing would heed. An export records the image options for the board."""
        for_images = {"--preset": self.preset, "--mean": self.mean, "--std": self.std, "--bgr": self.bgr}
        unused = [name for name, value in (for_images | {"--resize": self.resize}).items() if value]
        if unused and not exporting and "images" not in read_from:
            raise UsageError(f"{unused[0]} applies to image files, and --calib gives none: arrays are used as they are")
        if self.tokenizer and "sentences" not in read_from:
            raise UsageError("--tokenizer applies to a text file of sentences, and --calib gives none")

    def statistics(self, channels: int) -> tuple[Array, Array]:
        """The mean and the standard deviation of each channel."""
        if self.mean is None or self.std is None:
            raise UsageError(
                "images need --mean and --std, or a --preset: imagenet is --mean 123.675,116.28,103.53 "
                "--std 58.395,57.12,57.375, and ultralytics is --mean 0 --std 255"
            )
        if not {len(self.mean), len(self.std)} <= {1, channels}:
            raise UsageError(f"--mean and --std need one value, or one for each of the {channels} channels")
        return np.resize(np.array(self.mean, np.float32), channels), np.resize(np.array(self.std, np.float32), channels)


_PRESETS = {
    "imagenet": Preprocessing(mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375), resize="crop"),
    "ultralytics": Preprocessing(mean=(0.0,), std=(255.0,), resize="letterbox"),
}


def channel_axis(shape: tuple[int | str, ...] | None) -> int | None:
    """1 for an NCHW image, 3 for an NHWC one, and `None` for anything else."""
    return next((axis for axis in (1, 3) if shape[axis] in (1, 3)), None) if shape and len(shape) == 4 else None


def read_image(path: Path, name: str, shape: tuple[int | str, ...] | None, dtype: Any, how: Preprocessing) -> Array:
    """One image, without a batch axis, for the input `name`."""
    axis = channel_axis(shape)
    if shape is None or axis is None:
        raise DataError(f"{path} is an image, but the input {name!r} has the shape {shape}")
    height, width = shape[2:] if axis == 1 else shape[1:3]
    if isinstance(height, str) or isinstance(width, str):
        raise UsageError(f"the input {name!r} has no fixed size for images: give one with --input-shape")
    channels = int(shape[axis])
    mean, std = how.statistics(channels)
    pixels = np.asarray(_resized(_open(path, "L" if channels == 1 else "RGB"), (width, height), how), np.float32)
    values = (pixels.reshape(height, width, -1)[..., :: -1 if how.bgr else 1] - mean) / std
    return np.asarray(values.transpose(2, 0, 1) if axis == 1 else values, dtype)


def _open(path: Path, mode: str) -> Image.Image:
    try:
        with Image.open(path) as file:
            if file.width * file.height > MAX_PIXELS:
                raise DataError(f"{path} has over {MAX_PIXELS // 10**6} million pixels")
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
                return Image.fromarray(np.asarray(image, np.float32) / 257)
            return image.convert(mode)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"can't read the image {path}: {one_line(error)}") from error


def _resized(image: Image.Image, size: tuple[int, int], how: Preprocessing) -> Image.Image:
    method = Image.Resampling.BILINEAR
    if image.size == size:
        return image
    if how.resize == "letterbox":
        return ImageOps.pad(image, size, method, 114 if image.mode == "F" else "#727272")
    if how.resize == "crop":  # ImageNet's evaluation keeps the middle 224 of 256
        return ImageOps.fit(image, size, method, bleed=1 / 16 if how.preset == "imagenet" else 0)
    return image.resize(size, method)
