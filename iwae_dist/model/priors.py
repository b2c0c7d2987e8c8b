"""Gaussian densities, and the priors over the top stochastic layer."""

import math

import torch
from torch import Tensor, nn

from iwae_dist.runtime.precision import multiply_in_fp32

LOG_SQRT_TAU = 0.5 * math.log(math.tau)


def log_normal(z: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """The log-density of each coordinate."""
    return -0.5 * ((z - mean) * (-log_std).exp()).square() - log_std - LOG_SQRT_TAU


def log_standard_normal(z: Tensor) -> Tensor:
    """(..., Z) -> (...)."""
    return -0.5 * z.square().sum(-1) - LOG_SQRT_TAU * z.shape[-1]


class NormalPrior(nn.Module):
    """A prior's forward pass is its log-density, (..., Z) -> (...), and `sample(count)` gives (count, Z)."""

    def __init__(self, latent_size: int) -> None:
        super().__init__()
        self.register_buffer("origin", torch.zeros(latent_size), persistent=False)  # follows the model's device

    def forward(self, z: Tensor) -> Tensor:
        return log_standard_normal(z)

    def sample(self, count: int) -> Tensor:
        return torch.randn_like(self.get_buffer("origin").repeat(count, 1))


class MixturePrior(nn.Module):
    """A learned mixture of diagonal Gaussians."""

    # Below this the expanded square would cancel away too many digits.
    MIN_LOG_STD = -3.0

    def __init__(self, latents: int, components: int) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(components))
        self.mean = nn.Parameter(0.3 * torch.randn(components, latents))
        self.log_std = nn.Parameter(torch.zeros(components, latents))

    def forward(self, z: Tensor) -> Tensor:
        """(..., Z) -> (...). Expanding the square gives one matrix product, and no (..., components, Z) tensor."""
        log_std = self.log_std.clamp(min=self.MIN_LOG_STD)
        precision = (-2 * log_std).exp()
        weight = torch.cat([-0.5 * precision, self.mean * precision], -1)
        at_zero = self.logits.log_softmax(0) + log_normal(torch.zeros_like(self.mean), self.mean, log_std).sum(-1)
        return (multiply_in_fp32(torch.cat([z.square(), z], -1), weight.T) + at_zero).logsumexp(-1)

    def sample(self, count: int) -> Tensor:
        eps, u = torch.randn_like(self.mean[:1].repeat(count, 1)), torch.rand_like(self.logits[:1].repeat(count))
        index = torch.searchsorted(self.logits.softmax(0).cumsum(0)[:-1], u)
        return self.mean[index] + self.log_std.clamp(min=self.MIN_LOG_STD)[index].exp() * eps
