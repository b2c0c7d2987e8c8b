"""Annealed importance sampling (Neal 2001) with HMC, from the encoder to the posterior: N(eps; 0, I) w(eps)^β."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from iwae_dist import rng
from iwae_dist.estimators.noise_space import NoiseSpaceSampler
from iwae_dist.model.iwae import IWAE

LEAPFROG_STEPS, MAX_WIDTH = 6, 32
PILOT_STEPS, TARGET_ACCEPTANCE = 50, 0.7
INITIAL_STEP_SIZE, MAX_STEP_SIZE = 0.2, 0.5  # six steps of 0.5 are half a period of the standard normal


class ChainState(NamedTuple):
    eps: Tensor  # (b, width, Z)
    terms: Tensor  # (2, b, width): their sum is log w
    gradient: Tensor  # of log w


def get_betas(step_count: int) -> list[float]:
    """Dense near 0, where log w varies most."""
    return [(index / step_count) ** 2 for index in range(step_count + 1)]


class AnnealedSampler(NoiseSpaceSampler):
    """k chains for each example."""

    def __init__(self, model: IWAE, k: int, precision: str, example_count: int, step_count: int) -> None:
        width, self.step_count = min(k, MAX_WIDTH), step_count
        pass_count = 2 * LEAPFROG_STEPS * (PILOT_STEPS + step_count * math.ceil(k / width))
        super().__init__(model, k, precision, example_count, width, pass_count)

    def sample_chunk(self, x: Tensor, key: Tensor) -> Tensor:
        return self._anneal_chains(x, key, None)

    def sample_reverse_log_weights(self, x: Tensor, key: Tensor, eps: Tensor) -> Tensor:
        """From exact posterior samples eps (n, 1, Z) -> (n, k), whose exponentials are unbiased for 1 / p(x)."""
        return torch.cat(
            [self._anneal_chains(*chunk).sum(0)[:count] for count, chunk in self.iterate_chunks(x, key, eps)]
        )

    def _anneal_chains(self, x: Tensor, key: Tensor, posterior_eps: Tensor | None) -> Tensor:
        # From a pilot run: adapting them along the counted chains would bias the estimate.
        step_sizes, parts = self._tune_step_sizes(x, rng.derive_keys(key, "pilot")), []
        betas = get_betas(self.step_count)[:: 1 if posterior_eps is None else -1]
        for start in range(0, self.k, self.width):
            chain_keys = rng.split_keys(rng.derive_keys(key, "chains", int(posterior_eps is None)), self.width, start)
            eps = (
                self._sample_normal(x, chain_keys)
                if posterior_eps is None
                else posterior_eps.expand(-1, self.width, -1)
            )
            state, log_weight = ChainState(eps, *self.compute_gradient(x, eps)), eps.new_zeros((), dtype=torch.float64)
            for index, (previous, beta) in enumerate(pairwise(betas)):
                log_weight = log_weight + (beta - previous) * state.terms.sum(0).double()
                if index < self.step_count - 1:
                    step_size = step_sizes[min(int(math.sqrt(beta) * PILOT_STEPS), PILOT_STEPS - 1)]
                    state, _ = self._run_hmc(x, state, beta, step_size, rng.derive_keys(chain_keys, index))
            parts.append(torch.stack([state.terms[0], (log_weight - state.terms[0]).to(x)]))
        return torch.cat(parts, -1)[..., : self.k]

    def _tune_step_sizes(self, x: Tensor, key: Tensor) -> list[Tensor]:
        """(b, 1) for each of PILOT_STEPS temperatures."""
        chain_keys, step_sizes = rng.split_keys(key, self.width), [x.new_full((len(x), 1), INITIAL_STEP_SIZE)]
        eps = self._sample_normal(x, chain_keys)
        state = ChainState(eps, *self.compute_gradient(x, eps))
        for index, beta in enumerate(get_betas(PILOT_STEPS)[1:]):
            state, acceptance = self._run_hmc(x, state, beta, step_sizes[-1], rng.derive_keys(chain_keys, index))
            factor = (0.5 * (acceptance.mean(1, keepdim=True) - TARGET_ACCEPTANCE)).exp()
            step_sizes.append((step_sizes[-1] * factor).clamp(max=MAX_STEP_SIZE))
        return step_sizes[1:]

    def _run_hmc(
        self, x: Tensor, state: ChainState, beta: float, step_size: Tensor, keys: Tensor
    ) -> tuple[ChainState, Tensor]:
        """One transition that leaves the distribution at `beta` invariant, and its acceptance probability."""

        def compute_energy(state: ChainState, momentum: Tensor) -> Tensor:
            return 0.5 * (state.eps.square() + momentum.square()).sum(-1) - beta * state.terms.sum(0)

        jitter, threshold = rng.sample_uniform(rng.derive_keys(keys, "uniform"), 2).unbind(-1)
        half_step = (step_size * (0.5 + 0.7 * jitter) / 2)[..., None]  # varied, so that no trajectory is periodic
        proposal, momentum = state, self._sample_normal(x, keys)
        initial_energy = compute_energy(state, momentum)
        for _ in range(LEAPFROG_STEPS):
            momentum = momentum + half_step * (beta * proposal.gradient - proposal.eps)
            eps = proposal.eps + 2 * half_step * momentum
            proposal = ChainState(eps, *self.compute_gradient(x, eps))
            momentum = momentum + half_step * (beta * proposal.gradient - eps)
        acceptance = (initial_energy - compute_energy(proposal, momentum)).clamp(max=0).exp().nan_to_num(0)
        is_accepted = threshold < acceptance
        eps, gradient = (
            new.where(is_accepted[..., None], old) for new, old in zip(proposal[::2], state[::2], strict=True)
        )
        return ChainState(eps, proposal.terms.where(is_accepted, state.terms), gradient), acceptance

    def _sample_normal(self, x: Tensor, keys: Tensor) -> Tensor:
        return rng.sample_normal(keys, self.latent_size).to(x)
