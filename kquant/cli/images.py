"""Folders of images."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from kquant.core import KQuantError, TensorSpec, first_line

_SUFFIXES = (
    *(".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm"),
    *(".png", ".ppm", ".tif", ".tiff", ".webp"),
)

_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
"""Pillow goes by contents, and would hand some other formats to outside programs."""

_MODES: dict[int | None, str] = {1: "L", 3: "RGB", 4: "RGBA"}


def image_files(folder: Path) -> list[Path]:
    """At any depth, in order of name. Hidden files and folders are left out."""
    files = sorted(f for f in _visible_files(folder) if f.suffix.lower() in _SUFFIXES)
    if not files:
        raise KQuantError(
            f"There are no images in {str(folder)!r} or below it. "
            f"Pass a folder with files that end in {', '.join(_SUFFIXES)}."
        )
    return files


def _visible_files(folder: Path) -> Iterator[Path]:
    """Links are followed, but to each folder only once, since they may form a loop."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def image_shape(spec: TensorSpec, size: list[int] | None) -> tuple[int, int, int]:
    """The height, width and channels to read images at."""
    shape = (*spec.shape[1:], 1) if len(spec.shape) == 3 else spec.shape[1:]
    if len(shape) != 3 or shape[2] not in _MODES:
        raise KQuantError(
            f"Input {spec.name!r} has shape {spec.shape}, and images are (batch, height, width, "
            "1, 3 or 4 channels). Pass the samples as a .npy file."
        )
    height, width = size or shape[:2]
    if height is None or width is None:
        raise KQuantError("The model takes images of any size. Choose one with --size H W.")
    if shape[0] not in (None, height) or shape[1] not in (None, width):
        raise KQuantError(f"The model takes only images of size {shape[:2]}. Remove --size.")
    return height, width, shape[2] or 1


def read_image(path: Path, shape: tuple[int, int, int], crop: bool) -> np.ndarray:
    """Upright pixels of that shape: uint16 if the file has 16 bits, and else uint8."""
    try:
        with Image.open(path, formats=_FORMATS) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise KQuantError(
            f"Cannot read the image {str(path)!r}: {first_line(error)}. Repair or remove it."
        ) from error
    # Pillow opens some 16-bit files as "I", though only a TIFF can hold 32 bits.
    is_16_bit = image.mode.startswith("I;16") or (image.mode == "I" and stored.format != "TIFF")
    if image.mode in ("I", "F") and not is_16_bit:
        raise KQuantError(
            f"{str(path)!r} has 32-bit pixels, whose range is unknown. Pass them as a .npy file."
        )
    image, size = image.convert("F" if is_16_bit else _MODES[shape[2]]), (shape[1], shape[0])
    method = Image.Resampling.BILINEAR
    image = ImageOps.fit(image, size, method) if crop else image.resize(size, method)
    if not is_16_bit:
        return np.asarray(image).reshape(shape)
    pixels = np.repeat(np.rint(np.asarray(image)).astype(np.uint16)[..., None], shape[2], -1)
    pixels[..., 3:] = np.iinfo(np.uint16).max  # Opaque.
    return pixels
