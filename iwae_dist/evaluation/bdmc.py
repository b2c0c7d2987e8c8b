"""Bidirectional Monte Carlo (Grosse et al. 2015): each estimator's error on examples sampled from the model.

The latents that generated an example are an exact posterior sample. Annealing back from them gives a stochastic upper
bound on log p(x), and annealing forwards a lower one.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from iwae_dist import rng
from iwae_dist.config import DEFAULT_EVAL_K, EvalConfig
from iwae_dist.data.examples import check_finite
from iwae_dist.estimators.ais import AnnealedSampler
from iwae_dist.estimators.methods import Sampler, build_sampler
from iwae_dist.estimators.objectives import log_mean_exp
from iwae_dist.model.iwae import IWAE
from iwae_dist.runtime.distributed import DistributedContext


@torch.no_grad()
def run_bdmc(
    model: IWAE,
    count: int,
    config: EvalConfig,
    precision: str,
    compile_mode: str | bool,
    seed: int,
    context: DistributedContext,
    advance: Callable[[int], Any],
) -> dict[str, Any]:
    """`config` sets the annealing; the other methods have their defaults. `advance` counts to 2 * count."""
    with rng.fork_generator(seed, model.device):  # every rank samples them all, and scores its shard
        z = model.sample_latents(count)
        x = torch.cat([model.predict(rows).sample() for rows in z[0].split(1024)])
    shard_size = math.ceil(count / context.world_size)
    index = (torch.arange(shard_size, device=model.device) * context.world_size + context.rank).clamp(max=count - 1)
    x, key = x[index], rng.derive_keys(index, seed, "bdmc")
    eps = model.condition_on(x).proposal.invert([layer[index, None] for layer in z])

    def estimate(
        sampler: Sampler, sample_log_weights: Callable[[slice], Tensor], is_counted: bool
    ) -> tuple[Tensor, float]:
        start, bounds = time.perf_counter(), []
        for first in range(0, shard_size, sampler.round_rows):
            bounds.append(log_mean_exp(sample_log_weights(slice(first, first + sampler.round_rows)).double()))
            advance(len(bounds[-1]) * context.world_size * is_counted)
        scores = context.gather(torch.cat(bounds)).T.flatten()[:count].cpu()
        return check_finite(scores, "score", "sample {} of the model".format), time.perf_counter() - start

    def sample_forward(sampler: Sampler, rows: slice) -> Tensor:
        return sampler.sample_terms(x[rows], key[rows]).sum(0)

    estimates = {}
    for method, k in (DEFAULT_EVAL_K | {"ais": config.k}).items():
        sampler = build_sampler(model, replace(config, method=method, k=k), precision, shard_size)  # type: ignore[arg-type]
        sampler.compile(compile_mode, shard_size * (2 if method == "ais" else 1))
        estimates[method] = k, *estimate(sampler, partial(sample_forward, sampler), method == "ais")
    assert isinstance(sampler, AnnealedSampler)
    upper = -estimate(sampler, lambda rows: sampler.sample_reverse_log_weights(x[rows], key[rows], eps[rows]), True)[0]
    lower = estimates["ais"][1]

    def summarize(differences: Tensor, name: str) -> dict[str, Any]:
        return {name: differences.mean().item(), f"{name}_se": differences.std().item() / math.sqrt(count)}

    return {
        "examples": count,
        "ais_steps": config.ais_steps,
        "nll_lower": -upper.mean().item(),
        "nll_upper": -lower.mean().item(),
        **summarize(upper - lower, "gap"),
        "estimators": {
            method: {
                "k": k,
                "nll": -scores.mean().item(),
                **summarize((upper + lower) / 2 - scores, "error"),
                "seconds": seconds,
            }
            for method, (k, scores, seconds) in estimates.items()
        },
    }
