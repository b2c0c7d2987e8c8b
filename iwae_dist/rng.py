"""Random numbers as a pure function of a key: an integer hash, with no generator state.

In training, an example's key follows from the seed, the epoch and its index; in evaluation, from its values. Its noise
is therefore the same on any rank, in any batch or chunk and on any device, and a checkpoint needs no random state.
"""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


def _mix(x: Tensor) -> Tensor:
    """A bijection on int32, with the constants of Wellons's lowbias32. The masks make the shifts logical."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x7FEB352D
    x = (x ^ ((x >> 15) & 0x1FFFF)) * (0x846CA68B - 2**32)
    return x ^ ((x >> 16) & 0xFFFF)


def derive_seed(*stream: int | str) -> int:
    """A signed 32-bit integer for each `stream`, such as (seed, "latents", epoch)."""
    return int.from_bytes(hashlib.blake2b(repr(stream).encode(), digest_size=4).digest(), signed=True)


def derive_keys(index: Tensor, *stream: int | str) -> Tensor:
    """Distinct int32 keys for distinct `index` values, independent between streams."""
    return _mix(_mix(index.int()) ^ derive_seed(*stream))


def hash_rows(x: Tensor) -> Tensor:
    """(n, D) -> (n,) int32, equal for equal rows."""
    bits = (x.float().nan_to_num(math.pi) + 0.0).view(torch.int32)  # NaN and zero each have several bit patterns
    return _mix(bits ^ _mix(torch.arange(1, x.shape[1] + 1, dtype=torch.int32, device=x.device))).sum(1).int()


def split_keys(key: Tensor, count: int, start: int | Tensor = 0) -> Tensor:
    """(...) -> (..., count): children `start` to `start + count` of each key."""
    return _mix(key[..., None] ^ (torch.arange(count, dtype=torch.int32, device=key.device) + start))


def sample_uniform(key: Tensor, size: int) -> Tensor:
    """(...) -> (..., size), strictly between 0 and 1."""
    return ((split_keys(key, size) & 0x7FFFFF).float() + 0.5) * 2.0**-23


def sample_normal(key: Tensor, size: int) -> Tensor:
    """(...) -> (..., size), standard normal, by the Box-Muller transform."""
    half = (size + 1) // 2
    u = sample_uniform(key, 2 * half)
    radius, angle = (-2 * u[..., :half].log()).sqrt(), math.tau * u[..., half:]
    return torch.cat([radius * angle.cos(), radius * angle.sin()], -1)[..., :size]


def get_generator(device: torch.device) -> torch.Generator:
    """torch's global generator for `device`, which initializes weights and drives dropout."""
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@contextmanager
def fork_generator(seed: int | None, device: torch.device) -> Iterator[None]:
    """Seed the global generator, and restore its state afterwards. With `seed=None` it is left to advance."""
    with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=seed is not None):
        if seed is not None:
            get_generator(device).manual_seed(seed)
        yield
