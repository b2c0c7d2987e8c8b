"""Importance weights: log w = log p(x | z) + log p(z) - log q(z | x), for z sampled from the proposal."""

from typing import NamedTuple

from torch import Tensor

from iwae_dist import rng
from iwae_dist.model.iwae import Densities
from iwae_dist.model.proposals import Latents


class ImportanceSamples(NamedTuple):
    """k samples for each of B examples."""

    z: Latents
    log_likelihood: Tensor  # (B, k): log p(x | z)
    log_ratio: Tensor  # (B, k): log p(z) - log q(z | x)

    def log_w(self, kl_weight: Tensor | float = 1.0) -> Tensor:
        return self.log_likelihood + kl_weight * self.log_ratio


def compute_log_weights(densities: Densities, z: Latents, log_q: Tensor) -> ImportanceSamples:
    return ImportanceSamples(z, densities.log_likelihood(z), densities.log_prior(z) - log_q)


def sample_log_weights(densities: Densities, eps: Tensor) -> ImportanceSamples:
    """For standard normal eps (B, k, all layers' latents)."""
    return compute_log_weights(densities, *densities.proposal.sample(eps))


def sample_noise(densities: Densities, key: Tensor, k: int, start: int | Tensor = 0) -> Tensor:
    """An example's key (B,) -> eps (B, k, all layers' latents) for its samples `start` to `start + k`."""
    return rng.sample_normal(rng.split_keys(key, k, start), sum(densities.proposal.latent_sizes))
