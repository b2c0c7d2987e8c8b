"""From log-weights to a bound, and to the surrogate whose gradient trains the model."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from iwae_dist.config import ObjectiveConfig
from iwae_dist.estimators.log_weights import ImportanceSamples, compute_log_weights, sample_log_weights
from iwae_dist.model.iwae import Densities

Bound = Callable[[Tensor], Tensor]  # log w (B, k) -> (B,)
MIN_DREG_LOG_STD = -6.0


def log_mean_exp(log_w: Tensor) -> Tensor:
    """(..., k) -> (...): the importance weighted bound (Burda et al. 2015)."""
    return log_w.logsumexp(-1) - math.log(log_w.shape[-1])


def compute_grouped_bound(log_w: Tensor, k: int) -> Tensor:
    """(..., m * k) -> (...): the mean of m bounds of k samples each (Rainforth et al. 2018)."""
    return log_mean_exp(log_w.unflatten(-1, (-1, k))).mean(-1)


def compute_renyi_bound(log_w: Tensor, alpha: float) -> Tensor:
    """(..., k) -> (...): Li and Turner 2016."""
    if alpha == 1:
        return log_w.mean(-1)
    # float64, because dividing by 1 - alpha magnifies the rounding of log k as alpha nears 1
    return (log_mean_exp((1 - alpha) * log_w.double()) / (1 - alpha)).to(log_w.dtype)


def compute_bound(log_w: Tensor, objective: ObjectiveConfig) -> Tensor:
    """(B, samples) -> (B,): the objective's lower bound on log p(x), in nats."""
    match objective.name:
        case "vae":
            return log_w.mean(-1)
        case "iwae" | "dreg" | "piwae":
            return log_mean_exp(log_w)
        case "miwae":
            return compute_grouped_bound(log_w, objective.k)
        case "ciwae":
            return objective.beta * log_w.mean(-1) + (1 - objective.beta) * log_mean_exp(log_w)
        case "renyi":
            return compute_renyi_bound(log_w, objective.alpha)
    raise ValueError(f"objective {objective.name} has no built-in bound")


class _ScaleDRegGradient(torch.autograd.Function):
    """Multiplies the gradient that reaches z by 1 - β + β v, where v is the sample's normalized weight.

    v is not known until the forward pass ends, so it arrives by the backward pass: the second output, zeros that the
    caller adds to log w, receives the bound's gradient, which is v times one factor per example.
    """

    @staticmethod
    def forward(ctx: Any, z: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(beta)
        return z.clone(), z.new_zeros(z.shape[:-1])

    @staticmethod
    def backward(ctx: Any, grad_z: Tensor, grad_log_w: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        total = grad_log_w.sum(-1, keepdim=True)
        v = grad_log_w / total.where(total != 0, 1)  # total is zero for a batch's padding
        return grad_z * (1 + ctx.saved_tensors[0] * (v - 1))[..., None], None


def sample_dreg(densities: Densities, eps: Tensor, kl_weight: Tensor, v: Tensor | None = None) -> ImportanceSamples:
    """As `sample_log_weights`, but the IWAE bound's gradient to the encoder is that of Tucker et al. 2018.

    Only path gradients remain. Under a KL weight β their weight is (1 - β) v + β v², because only a share β of the
    score term is there to cancel. Samples resampled from a larger set bring their weights in that set as `v` (B, k).

    The path gradient's noise grows as 1 / std, and feeds on itself until training diverges. So an example with a very
    narrow proposal takes the plain IWAE gradient. That choice does not depend on eps, so it adds no bias.
    """
    z, log_q = densities.proposal.sample(eps)
    uses_dreg = densities.proposal.log_std.detach().amin(-1) > MIN_DREG_LOG_STD  # (B, 1)
    beta = kl_weight * uses_dreg
    # Upper layers were sampled from the unscaled z, so each path is scaled exactly once.
    if v is None:
        z, probes = map(list, zip(*[_ScaleDRegGradient.apply(layer, beta) for layer in z], strict=True))
    else:
        z, probes = [layer.detach().lerp(layer, (1 + beta * (v - 1))[..., None]) for layer in z], []
    samples = compute_log_weights(densities, z, densities.proposal.log_prob_frozen(z).where(uses_dreg, log_q))
    return ImportanceSamples(z, sum(probes, samples.log_likelihood), samples.log_ratio)


def compute_surrogate(
    densities: Densities, eps: Tensor, objective: ObjectiveConfig, kl_weight: Tensor, bound: Bound | None = None
) -> tuple[Tensor, Tensor]:
    """eps (B, samples, latents) -> what to differentiate (B,), and the bound to report (B,).

    A user's `bound` replaces the objective's.
    """
    bound = bound or (lambda log_w: compute_bound(log_w, objective))
    if objective.name == "piwae":  # the two halves of the model follow different bounds
        z, log_q = densities.proposal.sample(eps)
        samples = compute_log_weights(densities, [layer.detach() for layer in z], log_q.detach())
        for_encoder = compute_grouped_bound(
            compute_log_weights(densities.freeze(), z, log_q).log_w(kl_weight), objective.k
        )
        surrogate = bound(samples.log_w(kl_weight)) + (for_encoder - for_encoder.detach())
    else:
        is_dreg = objective.name == "dreg"
        samples = sample_dreg(densities, eps, kl_weight) if is_dreg else sample_log_weights(densities, eps)
        surrogate = bound(samples.log_w(kl_weight))
    return surrogate, bound(samples.log_w().detach())


def compute_resampled_surrogate(
    densities: Densities, eps: Tensor, u: Tensor, objective: ObjectiveConfig, kl_weight: Tensor
) -> tuple[Tensor, Tensor]:
    """As `compute_surrogate`, but only a few samples, resampled by weight, take the backward pass.

    The bound's gradient is a weighted mean over the samples, so over uniform u (B, 1) this one has the same mean.
    """
    with torch.no_grad():
        samples = sample_log_weights(densities, eps)
        log_w, count = samples.log_w(kl_weight), objective.resample
        v = log_w.softmax(-1)
        points = (u + torch.arange(count, device=u.device)) / count  # systematic resampling
        index = torch.searchsorted(v.cumsum(-1)[:, :-1].contiguous(), points)
    eps = eps.take_along_dim(index[..., None], 1)
    if objective.name == "dreg":
        resampled = sample_dreg(densities, eps, kl_weight, v.gather(1, index))
    else:
        resampled = sample_log_weights(densities, eps)
    surrogate = resampled.log_w(kl_weight).mean(-1)
    # Its value is the whole bound, so that a sample that is not finite still skips the step.
    return surrogate - surrogate.detach() + log_mean_exp(log_w), log_mean_exp(samples.log_w())
