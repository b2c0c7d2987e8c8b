"""Process settings that make the CPU fast, applied for the duration of a call."""

import ctypes
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

IS_GLIBC = platform.libc_ver()[0] == "glibc"


@contextmanager
def configure_cpu_runtime() -> Iterator[None]:
    """Avoid two slow paths: arithmetic on denormals, which tiny importance weights produce, and page faults."""
    if sys.float_info.min / 2 == 0:  # denormals are flushed already: this is a nested call
        yield
        return
    _set_malloc_thresholds(2**30)
    _set_flush_denormal(True)
    try:
        yield
    finally:
        _set_flush_denormal(False)
        _set_malloc_thresholds(2**25)  # where glibc's own adaptation ends


def _set_flush_denormal(enabled: bool) -> None:
    """The flag is per thread, and OpenMP's workers inherit it when they start, so they are restarted."""
    torch.set_flush_denormal(enabled)
    with suppress(AttributeError):  # a build of torch without OpenMP
        ctypes.CDLL(None).omp_pause_resource_all(2)  # omp_pause_hard


def _set_malloc_thresholds(byte_count: int) -> None:
    """glibc would return each large freed block to the system, and fault it in again at the next step."""
    if IS_GLIBC:
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, min(2 * byte_count, 2**31 - 1))
        mallopt(mmap_threshold, byte_count)
