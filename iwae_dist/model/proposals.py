"""q(z | x): the distribution from which an example's latents are sampled."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from iwae_dist.model.networks import call_frozen
from iwae_dist.model.priors import log_normal, log_standard_normal
from iwae_dist.runtime.precision import multiply_in_fp32

MIXING_SCALE = 0.1  # a new encoder is then nearly diagonal
Latents = list[Tensor]  # (B, k, size) for each stochastic layer, from the data upwards


def split_gaussian(output: Tensor) -> tuple[Tensor, Tensor]:
    """A network's output (..., 2 Z) -> mean and log standard deviation, out of autocast's 16 bits."""
    mean, log_variance = output.to(torch.promote_types(output.dtype, torch.float32)).chunk(2, -1)
    return mean, 0.5 * log_variance


def count_encoder_outputs(latent_size: int, has_full_covariance: bool) -> int:
    return 2 * latent_size + has_full_covariance * latent_size * (latent_size - 1) // 2


def build_proposal(output: Tensor, upper_encoders: list[nn.Module], sizes: tuple[int, ...]) -> "GaussianProposal":
    """From the first encoder's output (B, 1, outputs)."""
    size, mixing = sizes[0], None
    mean, log_std = split_gaussian(output[..., : 2 * size])
    if output.shape[-1] > 2 * size:
        # Each entry appears once below the diagonal of this square, with no scatter.
        entries = MIXING_SCALE * output[:, 0, 2 * size :].to(mean.dtype)
        square = torch.cat([entries[:, size - 1 :], entries.flip(-1)], -1).unflatten(-1, (size - 1, size - 1))
        mixing = F.pad(square.tril(), (0, 1, 1, 0))
    return GaussianProposal(mean, log_std, mixing, upper_encoders, sizes)


@dataclass(frozen=True)
class GaussianProposal:
    """q(z_1 | x) q(z_2 | z_1) ... q(z_L | z_L-1) for B examples, each Gaussian.

    z_1 = mean + std * ((I + mixing) eps). `mixing` is strictly lower triangular, so it leaves the determinant alone.
    """

    mean: Tensor  # (B, 1, Z_1)
    log_std: Tensor
    mixing: Tensor | None  # (B, Z_1, Z_1); None for a diagonal covariance, as the upper layers have
    upper_encoders: list[nn.Module]
    latent_sizes: tuple[int, ...]

    def sample(self, eps: Tensor) -> tuple[Latents, Tensor]:
        """Standard normal eps (B, k, sum of latent_sizes) -> reparameterized z, and log q(z | x) (B, k)."""
        mean, log_std = self.mean, self.log_std
        z: Latents = []
        log_q = log_standard_normal(eps)
        for layer, layer_eps in enumerate(eps.split(list(self.latent_sizes), -1)):
            if layer:
                mean, log_std = split_gaussian(self.upper_encoders[layer - 1](z[-1]))
            elif self.mixing is not None:
                layer_eps = layer_eps + multiply_in_fp32(layer_eps, self.mixing.mT)
            z.append(mean + log_std.exp() * layer_eps)
            log_q = log_q - log_std.sum(-1)
        return z, log_q

    def log_prob_frozen(self, z: Latents) -> Tensor:
        """log q(z | x) (B, k), differentiable through z alone."""
        log_q = log_standard_normal(self._invert_first(z[0])) - self.log_std.detach().sum(-1)
        for layer, encoder in enumerate(self.upper_encoders):
            # Frozen weights but live inputs: detaching the outputs would also cut the path to the layer below.
            log_q = log_q + log_normal(z[layer + 1], *split_gaussian(call_frozen(encoder, z[layer]))).sum(-1)
        return log_q

    def invert(self, z: Latents) -> Tensor:
        """The eps that `sample` maps to z."""
        eps = [self._invert_first(z[0])]
        for layer, encoder in enumerate(self.upper_encoders):
            mean, log_std = split_gaussian(encoder(z[layer]))
            eps.append((z[layer + 1] - mean) / log_std.exp())
        return torch.cat(eps, -1)

    def _invert_first(self, z: Tensor) -> Tensor:
        """Differentiable through z alone."""
        mixed = (z - self.mean.detach()) * (-self.log_std.detach()).exp()
        if self.mixing is None:
            return mixed
        return torch.linalg.solve_triangular(self.mixing.detach().mT, mixed, upper=True, left=False, unitriangular=True)
