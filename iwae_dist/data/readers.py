"""A file or directory to its arrays of examples. Formats that allow it are memory-mapped."""

__lazy_modules__ = ["pandas", "pyarrow.parquet"]

import gzip
import math
import re
import struct
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet

from iwae_dist.data.image_directory import list_images, read_images
from iwae_dist.data.source import TABLE_BYTES_PER_CELL, Source, build_table_source, check_size
from iwae_dist.data.table import PARQUET_SUFFIXES, TEXT_SUFFIXES, read_text_table, wrap_frame
from iwae_dist.errors import UserError, format_error

IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
EXAMPLE_WORDS = {"x", "image", "images", "imgs", "data", "inputs", "features"}
LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
UNSPLIT = "all"
TEXT_EXPANSION = 30  # bytes in memory for each byte of a text table


def read_sources(path: Path, is_format_1: bool = False) -> dict[str, Source]:
    """The user's own splits by name, or all examples under UNSPLIT. Format 1 pooled a directory's splits."""
    with _translate_errors(path):
        if path.is_dir():
            return _read_directory(path, is_format_1)
        if is_table_file(path):
            return {UNSPLIT: _read_table(path)}
        return _read_npz(path) if _starts_with(path, b"PK") else {UNSPLIT: Source(str(path), _read_array(path))}


def is_table_file(path: Path) -> bool:
    return path.suffix.lower() in TEXT_SUFFIXES + PARQUET_SUFFIXES and not path.is_dir()


def _read_table(path: Path) -> Source:
    if path.suffix.lower() in PARQUET_SUFFIXES:
        metadata = pyarrow.parquet.read_metadata(path)
        shape = (metadata.num_rows, metadata.num_columns)
        check_size(path, shape, TABLE_BYTES_PER_CELL * math.prod(shape))
        return build_table_source(str(path), wrap_frame(pd.read_parquet(path)))
    check_size(path, (), TEXT_EXPANSION * path.stat().st_size)
    if _starts_with(path, b"PK\x03\x04") or _starts_with(path, b"\x1f\x8b"):
        raise ValueError("it is compressed, or a workbook; save it as plain CSV")
    return build_table_source(str(path), *read_text_table(path))


def read_mask(path: Path) -> np.ndarray:
    """Unlike a file of examples, it may have one axis."""
    with _translate_errors(path):
        return next(iter(_read_npz(path).values())).array if _starts_with(path, b"PK") else _read_array(path)


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, EOFError, struct.error, zlib.error, zipfile.BadZipFile) as error:
        cause = format_error(error)
        if re.search("pickle|Python objects|Object arrays", cause):
            cause = "it holds pickled or unknown data, which is never loaded; save a plain numeric array"
        elif re.search("mmap length|end-of-stream|unpack requires|No data left|not a zip", cause):
            cause = "it is truncated"
        raise UserError(f"cannot read {path}: {cause}") from error


def _read_array(path: Path) -> np.ndarray:
    match path.suffix.lower():
        case ".npy" | ".npz":
            return np.load(path, mmap_mode="r", allow_pickle=False)
        case ".amat":
            check_size(path, (), 4 * path.stat().st_size)  # a value takes at least two characters
            with warnings.catch_warnings(action="ignore"):  # an empty file gets our own message
                return np.loadtxt(path, ndmin=2, encoding="utf-8-sig")
        case _:
            return _read_idx(path)


def _starts_with(path: Path, prefix: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(prefix)) == prefix


def _read_idx(path: Path) -> np.ndarray:
    is_compressed = _starts_with(path, b"\x1f\x8b")
    with gzip.open(path) if is_compressed else path.open("rb") as file:
        zero, type_code, dimension_count = struct.unpack(">HBB", file.read(4))
        if zero or type_code not in IDX_TYPES:
            raise ValueError("it is not .npy, .npz, .amat, IDX, .csv, .tsv, .parquet or a directory of images")
        shape = struct.unpack(f">{dimension_count}I", file.read(4 * dimension_count))
        expected = math.prod(shape) * np.dtype(IDX_TYPES[type_code]).itemsize
        check_size(path, shape, expected * is_compressed, path.stat().st_size)
        body = (
            np.frombuffer(file.read(expected + 1), "u1") if is_compressed else np.memmap(path, mode="r")[file.tell() :]
        )
    if len(body) != expected:
        raise ValueError(f"it is truncated or damaged: its data is not the {expected} bytes that its header states")
    return body.view(IDX_TYPES[type_code]).reshape(shape)


def _split_words(name: str) -> set[str]:
    """x_train, trainX and Xtrain all give x and train."""
    name = re.sub(r"([a-z])([A-Z])", r"\1_\2", name).lower()
    return set(
        re.findall("[a-z]+", re.sub(r"^[xy](?=train|test|val)|(?<=train)[xy]$|(?<=test)[xy]$", r"_\g<0>_", name))
    )


def _select_arrays(shapes: dict[str, tuple[int, ...]]) -> dict[str, str]:
    """The name of each split's array of examples, among those of an .npz."""
    candidates: dict[str, list[str]] = {}
    for name, shape in shapes.items():
        if len(shape) > 1 and not (words := _split_words(name)) & LABEL_WORDS:
            split = min((SPLIT_WORDS[word] for word in words & SPLIT_WORDS.keys()), default=UNSPLIT)
            candidates.setdefault(split, []).append(name)
    if "train" in candidates:
        candidates.pop(UNSPLIT, None)
    selected = {}
    for split, names in candidates.items() or [(UNSPLIT, [])]:
        names = [name for name in names if set() < _split_words(name) <= EXAMPLE_WORDS | SPLIT_WORDS.keys()] or names
        if len(names) != 1:
            raise ValueError(f"it has no obvious array among {list(shapes)}; call one of them x, or save it as .npy")
        selected[split] = names[0]
    return selected


def _read_npz(path: Path) -> dict[str, Source]:
    with np.load(path, allow_pickle=False) as archive:
        members = {info.filename[:-4]: info for info in archive.zip.infolist() if info.filename.endswith(".npy")}
        shapes = {name: _read_npy_shape(archive.zip, info) for name, info in members.items()}
        names = _select_arrays(shapes)
        loaded_bytes = sum(members[name].file_size for name in names.values())
        for name in names.values():
            check_size(path, shapes[name], loaded_bytes, path.stat().st_size)
        return {
            split: Source(f"{path}" + f":{name}" * (len(names) > 1), archive[name]) for split, name in names.items()
        }


def _read_npy_shape(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[int, ...]:
    with archive.open(member) as file:
        npy = np.lib.format
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > member.file_size:
        raise ValueError("it is truncated")
    return shape


def _read_directory(directory: Path, is_format_1: bool) -> dict[str, Source]:
    names, notes = list_images(directory, is_format_1)
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(SPLIT_WORDS.get(name.partition("/")[0].lower(), UNSPLIT), []).append(name)
    if is_format_1 or "train" not in groups or not groups.keys() & {"validation", "test"}:  # "train" may be a class
        groups = {UNSPLIT: names}
    elif UNSPLIT in groups:
        raise ValueError(f"{groups[UNSPLIT][0]} is outside its train, validation and test directories")
    sources = {split: read_images(directory, group, is_format_1) for split, group in groups.items()}
    sources["train" if "train" in sources else UNSPLIT].notes += notes
    return sources
