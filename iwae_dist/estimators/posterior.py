"""The posterior by importance weighting: its mean, a sample from it, interpolation and imputation."""

import torch
from torch import Tensor

from iwae_dist import rng
from iwae_dist.estimators.importance import Chunk, ImportanceSampler
from iwae_dist.estimators.log_weights import sample_log_weights
from iwae_dist.model.iwae import IWAE


def compute_posterior_mean(sampler: ImportanceSampler, x: Tensor, key: Tensor) -> Tensor:
    """x (n, D) -> E[z | x] (n, all layers' latents)."""

    def evaluate(chunk: Chunk) -> tuple[Tensor, Tensor]:
        samples = sample_log_weights(chunk.densities, chunk.eps)
        return samples.log_w(), torch.cat(samples.z, -1)

    return sampler.compute_expectation(x, key, evaluate)


@torch.no_grad()
def resample_latents(sampler: ImportanceSampler, x: Tensor, key: Tensor, count: int) -> Tensor:
    """x (n, D) -> z_1 (n, count, Z): each resampled from the k proposals by weight. NaN if no weight is finite."""
    model, latents = sampler.model, []
    for rows, row_key in zip(x.split(sampler.round_rows), key.split(sampler.round_rows), strict=True):
        weights = sampler.sample_terms(rows, row_key).sum(0).softmax(1)
        u = rng.sample_uniform(rng.derive_keys(row_key, "resample"), count).to(weights)
        index = torch.searchsorted(weights.cumsum(1)[:, :-1].contiguous(), u)
        eps = rng.sample_normal(rng.split_keys(row_key, sampler.k).gather(1, index), sum(model.latent_sizes))
        z, _ = model.condition_on(rows).proposal.sample(eps)
        latents.append(z[0].where(weights[:, :1, None].isfinite(), torch.nan))
    return torch.cat(latents)


@torch.no_grad()
def reconstruct(sampler: ImportanceSampler, x: Tensor, key: Tensor) -> Tensor:
    """x (n, D) -> the mean of p(x | z) (n, D), for one z from the posterior."""
    model, latents = sampler.model, resample_latents(sampler, x, key, 1)[:, 0]
    parts = zip(latents.split(1024), rng.derive_keys(key, "values").split(1024), strict=True)
    return torch.cat([model.likelihood.predict_mean(model.run_decoder(z), part_key) for z, part_key in parts])


@torch.no_grad()
def sample_imputations(sampler: ImportanceSampler, x: Tensor, key: Tensor, count: int) -> Tensor:
    """x (n, D), with NaN where missing -> (n, count, D): samples of the missing values given the observed ones."""
    # From torch's generator, and not from the values, so that equal rows get independent samples.
    key = key ^ torch.randint_like(key, 2**31 - 1)
    return (
        sampler.model.predict(resample_latents(sampler, x, key, count)).sample().where(x.isnan()[:, None], x[:, None])
    )


def interpolate(model: IWAE, start: Tensor, end: Tensor, steps: int) -> Tensor:
    """(n, D) each -> (n, steps, D): decoded means along the line between their proposals' means."""
    first, last = (model.condition_on(x).proposal.mean for x in (start, end))
    output = model.run_decoder(torch.lerp(first, last, torch.linspace(0, 1, steps).to(first)[:, None]))
    return model.likelihood.predict_mean(output, first.new_ones(1, 1).int())  # one key, so that the line is smooth


def impute(
    sampler: ImportanceSampler, x: Tensor, mask: Tensor, key: Tensor, chains: int = 8, rounds: int = 8
) -> Tensor:
    """x (n, D), with E[value | the observed values] where `mask` is true.

    Each round proposes k samples from the encoder of the last round's imputation, and weights them by the observed
    values alone. One such proposal is narrow, so the result is the mean of several independent chains.
    """

    def evaluate(chunk: Chunk) -> tuple[Tensor, Tensor]:
        densities, (z, log_q) = chunk.densities, chunk.densities.proposal.sample(chunk.eps)
        log_observed, means = densities.predict_masked(z, mask[chunk.rows], rng.derive_keys(chunk.keys, "values"))
        return log_observed + densities.log_prior(z) - log_q, means

    likelihood = sampler.model.likelihood
    if likelihood.marginalizes_nan:  # its encoder has learned to propose from the observed values alone
        statistics = sampler.compute_expectation(x.masked_fill(mask, torch.nan), key, evaluate)
        return likelihood.decide(statistics).where(mask, x)
    x = sampler.model.data_mean.where(mask, x)  # the first guess
    total = torch.zeros_like(x)
    for chain in range(chains):
        imputed = x
        for round_index in range(rounds):
            round_key = rng.derive_keys(key, chain, round_index)
            imputed = sampler.compute_expectation(imputed, round_key, evaluate).where(mask, x)
        total += imputed
    return (total / chains).where(mask, x)
