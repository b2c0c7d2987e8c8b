"""A directory of images to one array. No image is left out in silence."""

__lazy_modules__ = ["PIL"]

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from iwae_dist.data.source import Source, check_size
from iwae_dist.errors import UserError, format_error

FORMAT_1_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".pgm", ".ppm", ".pbm", ".tif", ".tiff", ".webp"}
# Pillow cannot read the last four, which then get an error.
SUFFIXES = FORMAT_1_SUFFIXES | {
    *(".jfif", ".jpe", ".avif", ".apng", ".pnm", ".jp2", ".j2k", ".tga", ".pcx", ".qoi", ".dib"),
    *(".heic", ".heif", ".jxl", ".dcm"),
}


def list_images(directory: Path, is_format_1: bool = False) -> tuple[list[str], list[str]]:
    """Relative paths in natural order, 2.png before 10.png, and a note on the files that were skipped."""

    def raise_error(error: OSError) -> None:
        raise UserError(f"cannot read {error.filename}: {format_error(error)}")

    names, skipped = list[str](), list[str]()
    for parent, subdirectories, files in os.walk(directory, onerror=raise_error, followlinks=not is_format_1):
        relative = Path(parent).relative_to(directory)
        is_cycle = any((directory / ancestor).samefile(parent) for ancestor in relative.parents)
        if is_cycle or {"run.json", "config.yaml"} <= set(files):  # a run directory's images are not data
            subdirectories.clear()
            continue
        subdirectories[:] = [name for name in subdirectories if not name.startswith((".", "__MACOSX"))]
        for path in (relative / name for name in files if not name.startswith(".")):
            is_image = path.suffix.lower() in (FORMAT_1_SUFFIXES if is_format_1 else SUFFIXES)
            (names if is_image else skipped).append(path.as_posix())
    if not names:
        raise UserError(f"cannot read {directory}: it holds no images")
    names.sort(key=lambda name: Path(name).parts)  # breaks the ties of the next sort, such as 1.png and 01.png
    names.sort(key=lambda name: [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))])
    note = f"skipped {len(skipped)} files without an image suffix: {', '.join(sorted(skipped)[:3])}"
    return names, [note + ", ..." * (len(skipped) > 3)] if skipped else []


def read_images(directory: Path, names: list[str], is_format_1: bool = False) -> Source:
    """(N, C, H, W) bytes, with a row for each page of each file. Format 1 read first pages only."""
    page_counts, channel_count, pixel_count = [], 1, 0
    for name in names:  # the headers alone, so that the size is checked before anything is decoded
        with _open_image(directory / name) as image:
            page_counts.append(1 if is_format_1 or image.format == "MPO" else getattr(image, "n_frames", 1))
            channel_count = max(channel_count, 1 if _is_grey(image) else 3)
            pixel_count = max(pixel_count, image.width * image.height)
            check_size(directory / name, (page_counts[-1], image.height, image.width))
    check_size(
        directory, (sum(page_counts), channel_count, pixel_count), sum(page_counts) * channel_count * pixel_count
    )

    array, row_names = np.empty(0, np.uint8), list[str]()
    for name, page_count in zip(names, page_counts, strict=True):
        with _open_image(directory / name) as image:
            for page in range(page_count):
                image.seek(page)
                pixels = _decode_page(image, is_format_1)
                if not row_names:
                    array = np.empty((sum(page_counts), channel_count, *pixels.shape[1:]), np.uint8)
                if pixels.shape[1:] != array.shape[2:]:
                    first, this = (f"{values.shape[-1]}x{values.shape[-2]}" for values in (array, pixels))
                    raise ValueError(f"mixed image sizes: {names[0]} is {first} and {name} is {this}")
                array[len(row_names)] = pixels
                row_names.append(name if page_count == 1 else f"{name}#{page}")
    return Source(str(directory), array, row_names)


@contextmanager
def _open_image(path: Path) -> Iterator["Image.Image"]:
    try:
        # Our own size limit is far below that of Pillow's warning.
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path) as image,
        ):
            yield image
    except UserError:
        raise
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise UserError(f"cannot read {path}: {format_error(error)}") from error


def _is_grey(image: "Image.Image") -> bool:
    return image.mode in ("1", "L", "LA")


def _decode_page(image: "Image.Image", is_format_1: bool) -> np.ndarray:
    """(1, H, W) or (3, H, W) bytes."""
    check_size(getattr(image, "filename", ""), (1, image.height, image.width))
    # Pillow opens 16-bit colour as 8-bit, and only the decoder's arguments show it.
    tiles = getattr(image, "tile", [])
    is_deep_colour = any(re.search(";16[BLN]", str(tile.args)) for tile in tiles)
    is_deep_colour |= any(tile.codec_name == "ppm" and tile.args[-1] > 255 for tile in tiles)
    if image.mode.startswith(("I", "F")) or (is_deep_colour and not is_format_1):
        raise ValueError("it has more than 8 bits per channel; save such data as .npy")
    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255:
        raise ValueError("it has transparent pixels; flatten it onto a background")
    return np.atleast_3d(np.asarray(image.convert("L" if _is_grey(image) else "RGB"))).transpose(2, 0, 1)
