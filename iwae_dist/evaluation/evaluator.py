"""The held-out likelihood and its diagnostics. Every rank scores a shard of each round of examples."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from iwae_dist import rng
from iwae_dist.config import EvalConfig
from iwae_dist.data.examples import Examples, check_finite
from iwae_dist.errors import StopRequested
from iwae_dist.estimators.methods import build_sampler
from iwae_dist.estimators.objectives import log_mean_exp
from iwae_dist.estimators.pareto import LOOSE_PARETO_K, MIN_SAMPLES, estimate_pareto_k
from iwae_dist.evaluation.active_units import ActiveUnitCounter
from iwae_dist.model.iwae import IWAE
from iwae_dist.model.networks import use_mode
from iwae_dist.runtime.distributed import DistributedContext

DIAGNOSTIC_COUNT = 4


@dataclass(frozen=True)
class Evaluation:
    log_likelihood: Tensor  # (N,) float64, in the examples' order
    nll_by_k: dict[int, float]
    diagnostics: dict[str, Any]
    seconds: float

    @property
    def nll(self) -> float:
        return -self.log_likelihood.mean().item()


def compute_bounds_by_k(log_w: Tensor, ks: list[int]) -> list[Tensor]:
    """(n, k) -> (n,) for each of `ks`: the mean bound over all the whole groups that the samples hold."""
    group_bounds = {1: log_w}
    for k in ks:
        if k > 1:  # from the largest groups that divide it, so that few passes read the whole table
            divisor = max(size for size in group_bounds if k % size == 0)
            groups = group_bounds[divisor][:, : log_w.shape[1] // k * (k // divisor)]
            group_bounds[k] = log_mean_exp(groups.unflatten(1, (-1, k // divisor)))
    return [group_bounds[k].mean(1) for k in ks]


class Evaluator:
    def __init__(
        self,
        model: IWAE,
        parts: list[Examples],
        config: EvalConfig,
        precision: str,
        context: DistributedContext,
        is_test: bool = True,
    ) -> None:
        self.model, self.parts, self.context = model, parts, context
        self.shard_size = math.ceil(max(map(len, parts)) / context.world_size)
        self.config, self.sampler, k = config, build_sampler(model, config, precision, self.shard_size), config.k
        self.has_pareto_k = is_test and k >= MIN_SAMPLES
        self.ks = [j * 10**power for power in range(7) for j in (1, 2, 5) if j * 10**power < k] + [k]
        self.warm_up_seconds = 0.0

    @torch.no_grad()
    def warm_up(self, compile_mode: str | bool, call_count: int = 1) -> None:
        """Compile if `call_count` evaluations repay it. On a GPU, also load the kernels and reserve the memory."""
        start, device = time.perf_counter(), self.context.device
        with use_mode(self.model, training=False):
            self.sampler.compile(compile_mode, call_count * self.shard_size)
            if device.type == "cuda" and self.config.method != "ais":
                row_count = min(len(self.parts[0]), self.shard_size, self.sampler.round_rows)
                self._score_rows(self.parts[0], torch.arange(row_count, device=device), 0).square().sum(0).cpu()
        self.warm_up_seconds = time.perf_counter() - start

    @torch.no_grad()
    def __call__(self, seed: int = 0, advance: Callable[[int], Any] = lambda count: None) -> Evaluation:
        context, total, start = self.context, sum(map(len, self.parts)), time.perf_counter()
        scores, sums, counter = [], torch.zeros((), device=context.device), ActiveUnitCounter(self.model)
        column_count = len(self.ks) + DIAGNOSTIC_COUNT
        # Short rounds: no rank waits long in a collective, and a stop request takes effect soon.
        round_size = self.sampler.round_rows * context.world_size
        rounds = (
            (part, index)
            for part in self.parts
            for index in torch.arange(len(part), device=context.device).split(round_size)
        )
        for examples, index in rounds:
            with use_mode(self.model, training=False):
                shard = self._score_rows(examples, index[context.rank :: context.world_size], seed)
            padding = math.ceil(len(index) / context.world_size) - len(shard)
            # One more row carries each rank's stop request.
            shards = context.gather(F.pad(shard, (0, 0, 0, padding + 1), value=float(context.stop_requested)))
            table = shards.transpose(0, 1).flatten(0, 1)[: len(index)]
            scores.append(table[:, len(self.ks) - 1].clone())
            sums = sums + table[:, :column_count].sum(0)
            counter.add(table[:, column_count:].unflatten(1, (2, -1)).transpose(0, 1))
            if shards[:, -1].any():
                raise StopRequested("stopped during evaluation")
            advance(len(index))

        *bounds, log_likelihood, log_ratio, sample_size, pareto_k = (sums / total).tolist()
        active_units = counter.count_by_layer()
        diagnostics = {
            "reconstruction_nll": -log_likelihood,
            "kl": -log_ratio,
            "effective_sample_size": sample_size,
            **({"pareto_k": pareto_k} if self.has_pareto_k else {}),
            "active_units": sum(active_units),
            "active_units_per_layer": active_units,
        }
        nll_by_k = {k: -bound for k, bound in zip(self.ks, bounds, strict=True)}
        return Evaluation(torch.cat(scores).cpu(), nll_by_k, diagnostics, time.perf_counter() - start)

    def _score_rows(self, examples: Examples, index: Tensor, seed: int) -> Tensor:
        """(n,) -> (n, columns): the bound at each of `ks`, the diagnostics, and `ActiveUnitCounter`'s input."""
        if not len(index):  # a user's modules need not accept an empty batch
            return index.new_zeros(
                0, len(self.ks) + DIAGNOSTIC_COUNT + 2 * sum(self.model.latent_sizes), dtype=torch.float64
            )
        x, key = examples.get_inputs(index, seed)
        terms = self.sampler.sample_terms(x, key)
        log_w = terms.sum(0)
        sample_size = 1 / log_w.softmax(1).square().sum(1)
        pareto_k = estimate_pareto_k(log_w).to(log_w) if self.has_pareto_k else torch.zeros_like(sample_size)
        # With zero noise, each layer receives the mean of the one below.
        eps = rng.sample_normal(rng.derive_keys(key, "active units"), sum(self.model.latent_sizes))
        z, _ = self.model.condition_on(x).proposal.sample(torch.stack([0 * eps, eps], 1))
        mean, sample = torch.cat(z, -1).unbind(1)
        columns = torch.stack([*compute_bounds_by_k(log_w, self.ks), *terms.mean(-1), sample_size, pareto_k], 1)
        return torch.cat([columns, mean, sample - mean], 1).double()

    def _is_likely_loose(self, diagnostics: dict[str, Any]) -> bool:
        if self.has_pareto_k:
            return diagnostics["pareto_k"] > LOOSE_PARETO_K
        # Too few samples to fit a tail: they suffice only if their weights are nearly equal.
        return self.sampler.k == 1 or diagnostics["effective_sample_size"] < self.sampler.k / 2

    def check_scores(self, evaluation: Evaluation) -> Tensor:
        """The examples' log-likelihoods, if all are finite."""
        for part, scores in zip(self.parts, evaluation.log_likelihood.split(list(map(len, self.parts))), strict=True):
            check_finite(scores, "score", part.describe_row)
        return evaluation.log_likelihood

    def build_results(self, evaluation: Evaluation) -> dict[str, Any]:
        """The metrics of results.json and `evaluate --json` that describe a test set."""
        scores = self.check_scores(evaluation)
        return {
            "test_nll": evaluation.nll,
            "test_nll_se": scores.std().item() / math.sqrt(len(scores)) if len(scores) > 1 else None,
            "test_examples": len(scores),
            "eval_method": self.config.method,
            "eval_k": self.sampler.k,
            **({"ais_steps": self.config.ais_steps} if self.config.method == "ais" else {}),
            "likelihood": self.model.schema.likelihood,
            "is_likelihood": all(part.is_likelihood for part in self.parts),
            "bits_per_dim": evaluation.nll / (self.model.size * math.log(2)),
            "pareto_k": None,
            **evaluation.diagnostics,
            "is_likely_loose": self._is_likely_loose(evaluation.diagnostics),
            "nll_by_k": {str(k): nll for k, nll in evaluation.nll_by_k.items()},
            "eval_seconds": self.warm_up_seconds + evaluation.seconds,
            "eval_images_per_second": len(scores) / evaluation.seconds,
            "world_size": self.context.world_size,
            "device": self.context.device_name,
            "precision": self.sampler.precision,
        }
