"""Fit a full-covariance Gaussian to each example's posterior, then importance-sample from it with new noise.

The fit never sees the counted samples, so exp(bound) is still an unbiased estimate of p(x).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from iwae_dist import rng
from iwae_dist.config import DEFAULT_EVAL_K
from iwae_dist.estimators.noise_space import NoiseSpaceSampler
from iwae_dist.model.iwae import IWAE
from iwae_dist.model.priors import log_standard_normal

FIT_WIDTH = 32  # gradients in a round
FIT_ROUNDS, MAX_FIT_ROUNDS = 9, 200  # the first is for up to 50 latents, at the default k
FIRST_STEP_SIZE, LAST_STEP_SIZE = 0.5, 0.2
ENCODER_FRACTION = 0.05  # of the counted samples: they cover the modes and tails that the fit has missed
MAX_STEP_NORM = 3.0  # of one round's relative change to the precision


class GaussianFit(NamedTuple):
    """eps = mean + u @ factor, for standard normal u."""

    mean: Tensor  # (b, 1, Z)
    factor: Tensor  # (b, Z, Z), lower triangular


def update_fit(fit: GaussianFit, u: Tensor, gradient: Tensor, step_size: float) -> GaussianFit:
    """A natural-gradient step on KL(fit || posterior), from the log-posterior's `gradient` (b, s, Z) at u.

    The quadratic term keeps the precision positive definite (Lin, Schmidt and Khan 2020).
    """
    identity = torch.eye(u.shape[-1], dtype=u.dtype, device=u.device)
    local_gradient = gradient @ fit.factor.mT
    moment = u.mT @ (local_gradient + u)  # by Stein's lemma, s times (I - the mean Hessian); zero at a perfect fit
    error = (moment + moment.mT) / (2 * len(u))
    # Far from the posterior, a full step would overshoot, and the estimate's noise would shrink every direction.
    damped_size = step_size / (step_size * torch.linalg.matrix_norm(error, keepdim=True) / MAX_STEP_NORM).clamp(min=1)
    shifted = identity - damped_size * error
    root, info = torch.linalg.cholesky_ex(torch.baddbmm(identity, shifted, shifted, beta=0.5, alpha=0.5))
    factor = torch.linalg.solve_triangular(root, fit.factor, upper=False)
    mean = fit.mean + damped_size * gradient.mean(1, keepdim=True) @ factor.mT @ factor
    is_valid = ((info == 0) & mean.sum((1, 2)).isfinite())[:, None, None]
    return GaussianFit(mean.where(is_valid, fit.mean), factor.where(is_valid, fit.factor))


def build_fit_points(latent_size: int, round_count: int) -> Tensor:
    """(rounds, FIT_WIDTH, Z): antithetic pairs along random orthogonal bases, at the typical radius of N(0, I).

    Their second moment is much closer to the identity than that of independent samples.
    """
    count = round_count * FIT_WIDTH // 2
    keys = rng.derive_keys(torch.arange(math.ceil(count / latent_size) * latent_size), "fit points")
    bases = torch.linalg.qr(rng.sample_normal(keys, latent_size).view(-1, latent_size, latent_size)).Q
    points = math.sqrt(latent_size) * bases.flatten(0, 1)[:count].view(round_count, -1, latent_size)
    return torch.cat([points, -points], 1)


class AdaptiveSampler(NoiseSpaceSampler):
    def __init__(self, model: IWAE, k: int, precision: str, example_count: int) -> None:
        # A round's estimate is noisier with more latents, so the fit takes more rounds, with smaller steps.
        self.size_ratio = max(1, sum(model.latent_sizes) / 50)
        effort = self.size_ratio * max(1, math.sqrt(k / DEFAULT_EVAL_K["adaptive"]))
        round_count = min(round(FIT_ROUNDS * effort), MAX_FIT_ROUNDS)
        super().__init__(model, k, precision, example_count, FIT_WIDTH, 2 * round_count + k / FIT_WIDTH)
        self.points = build_fit_points(self.latent_size, round_count).to(model.data_mean)

    def fit_posterior(self, x: Tensor) -> GaussianFit:
        identity = torch.eye(self.latent_size, dtype=x.dtype, device=x.device)
        fit = GaussianFit(x.new_zeros(len(x), 1, self.latent_size), identity.expand(len(x), -1, -1))
        for index, u in enumerate(self.points):
            eps = fit.mean + u @ fit.factor
            step_size = FIRST_STEP_SIZE * (LAST_STEP_SIZE / FIRST_STEP_SIZE) ** (index / (len(self.points) - 1))
            fit = update_fit(fit, u, self.compute_gradient(x, eps)[1] - eps, step_size / self.size_ratio)
        return fit

    def sample_chunk(self, x: Tensor, key: Tensor) -> Tensor:
        mean, factor = self.fit_posterior(x)
        log_determinant = factor.diagonal(dim1=1, dim2=2).log().sum(1, keepdim=True)
        identity = torch.eye(self.latent_size, dtype=x.dtype, device=x.device)
        inverse, parts = torch.linalg.solve_triangular(factor, identity, upper=False), []
        for start in range(0, self.k, self.width):
            sample_keys = rng.split_keys(key, self.width, start)
            u = rng.sample_normal(sample_keys, self.latent_size).to(x)
            is_from_encoder = rng.sample_uniform(rng.derive_keys(sample_keys, "component"), 1) < ENCODER_FRACTION
            eps = u.where(is_from_encoder, mean + u @ factor)
            log_fit = log_standard_normal(((eps - mean) @ inverse).where(is_from_encoder, u)) - log_determinant
            # log of the mixture's density over the encoder's, which log w already divides by
            log_ratio = (log_fit - log_standard_normal(eps) + math.log1p(-ENCODER_FRACTION)).logaddexp(
                x.new_full((), math.log(ENCODER_FRACTION))
            )
            log_likelihood, log_prior_ratio = self.compute_terms(x, eps)
            parts.append(torch.stack([log_likelihood, log_prior_ratio - log_ratio]))
        return torch.cat(parts, -1)[..., : self.k]
