"""(seed, step, rank) to a batch. An example's batch and noise in an epoch never depend on the number of ranks."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from iwae_dist import rng
from iwae_dist.data.examples import Examples
from iwae_dist.data.source import CHUNK_VALUES


class Batch(NamedTuple):
    """One rank's shard of a global batch. Every shard has one size, so that the step compiles once."""

    values: Tensor  # (b, D), as `Examples.take` gives them
    keys: Tensor  # (2, b): for the binarization, and for the latents
    weight: Tensor  # (b,): 1 / (examples in the global batch), and 0 for padding


class BatchSampler:
    def __init__(
        self, examples: Examples, size: int, seed: int, rank: int, world_size: int, device: torch.device
    ) -> None:
        self.examples, self.seed = examples, seed
        self.rank, self.world_size, self.device = rank, world_size, device
        self.size = min(size, len(examples))
        self.per_device_batch_size = math.ceil(self.size / world_size)
        self.steps_per_epoch = math.ceil(len(examples) / self.size)

    def iterate_batches(self, step: int) -> Iterator[Batch]:
        """The batches from the run's `step` to the end of its epoch."""
        epoch, first = divmod(step, self.steps_per_epoch)
        order = torch.arange(len(self.examples), device=self.device)
        order = rng.derive_keys(order, self.seed, "order", epoch).argsort()
        batches = F.pad(order, (0, -len(order) % self.size), value=-1).view(-1, self.size)  # -1 is padding
        index = F.pad(batches, (0, -self.size % self.world_size), value=-1)[:, self.rank :: self.world_size]
        weight = (index >= 0) / (batches >= 0).sum(1, keepdim=True)
        index = index.where(index >= 0, order[: index.shape[1]])  # distinct examples, since batch norm sees padding
        visit = (self.seed, epoch) if self.examples.schema.binarize == "dynamic" else ()
        pixel_keys, latent_keys = (
            rng.derive_keys(index, "pixels", *visit),
            rng.derive_keys(index, "latents", self.seed, epoch),
        )
        keys = torch.stack([pixel_keys, latent_keys], 1)
        # One gather serves a block of steps, so that the host makes few calls for each.
        block_size = max(1, CHUNK_VALUES // (self.per_device_batch_size * len(self.examples.layout)))
        for start in range(first, self.steps_per_epoch, block_size):
            block = slice(start, start + block_size)
            values = self.examples.take(index[block].flatten()).to(self.device).unflatten(0, index[block].shape)
            yield from map(Batch, values, keys[block], weight[block])
