"""Writes that a crash or a full disk cannot leave half done."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from iwae_dist.errors import UserError, format_error


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path` once the block has ended without an error."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)  # the new name must survive a power failure too
        finally:
            os.close(directory)
    except OSError as error:
        raise UserError(f"cannot write {path}: {format_error(error)}") from error


def write_atomic(path: Path, content: bytes | str) -> None:
    with open_atomic(path) as file:
        file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def check_output_path(name: str, *suffixes: str) -> Path:
    """Fail now, not after the work. The suffix also keeps a typing error from replacing a model or a data file."""
    path = Path(os.path.expanduser(name))
    if path.suffix.lower() not in suffixes:
        raise UserError(f"the output {name!r} must end in {' or '.join(suffixes)} here")
    if path.is_dir() or not (directory := get_existing_parent(path)).is_dir() or not os.access(directory, os.W_OK):
        raise UserError(f"cannot write {path}: it is a directory, or its directory is not writable")
    return path


def get_existing_parent(path: Path) -> Path:
    return next(parent for parent in path.absolute().parents if parent.exists())


def write_json(path: Path, value: Any) -> None:
    write_atomic(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"cannot read {path}: {format_error(error)}") from error


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "iwae_dist")
