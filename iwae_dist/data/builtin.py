"""The named data sets' files, and their download."""

__lazy_modules__ = ["torchvision"]

import socket
from dataclasses import replace
from http.client import HTTPException
from pathlib import Path

import torchvision
from filelock import FileLock

from iwae_dist.atomic_io import get_cache_directory
from iwae_dist.config import DataConfig
from iwae_dist.data.readers import UNSPLIT, read_sources
from iwae_dist.data.source import Source
from iwae_dist.errors import UserError, format_error

SAMPLE = Path(__file__).with_name("mnist-sample.npz")
TORCHVISION_CLASSES = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "kmnist": "KMNIST"}
FILES = {"train": "train-images-idx3-ubyte", "test": "t10k-images-idx3-ubyte"}
TIMEOUT_SECONDS = 10


def read_builtin(data: DataConfig, split: str) -> Source:
    sources = read_sources(fetch_builtin_file(data, split))
    return replace(sources.get(split) or sources[UNSPLIT], is_builtin=True)


def get_builtin_path(data: DataConfig, split: str) -> Path:
    """The file need not exist yet."""
    if data.name == "mnist-sample":
        return SAMPLE
    unpacked = Path(data.root or get_cache_directory(), TORCHVISION_CLASSES[data.name], "raw", FILES[split])
    return unpacked if unpacked.exists() else unpacked.with_name(f"{unpacked.name}.gz")


def fetch_builtin_file(data: DataConfig, split: str) -> Path:
    path = get_builtin_path(data, split)
    raw = path.parent
    if not path.exists():
        try:
            raw.mkdir(parents=True, exist_ok=True)
            with FileLock(raw / ".lock"):
                if not path.exists():  # another process may have fetched it while this one waited
                    _download(data, path)
        except (OSError, RuntimeError, ValueError, HTTPException) as error:
            raise UserError(
                f"{path} is missing and its download failed ({format_error(error)}); point --data.root at a "
                "directory that "
                f"holds {raw.parent.name}/raw/, or try --config quickstart, which needs no download"
            ) from error
    return path


def _download(data: DataConfig, target: Path) -> None:
    source = getattr(torchvision.datasets, TORCHVISION_CLASSES[data.name])
    mirrors, partial = [data.mirror] if data.mirror else source.mirrors, target.with_suffix(".partial")
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)  # torchvision sets none, and would wait forever behind a firewall
    try:
        for mirror in mirrors:
            try:
                url, md5 = f"{mirror.rstrip('/')}/{target.name}", dict(source.resources)[target.name]
                torchvision.datasets.utils.download_url(url, target.parent, partial.name, md5)
                partial.replace(target)
                return
            except (OSError, RuntimeError, HTTPException):
                if mirror == mirrors[-1]:
                    raise
    finally:
        socket.setdefaulttimeout(timeout)
        partial.unlink(missing_ok=True)
