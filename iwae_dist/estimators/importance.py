"""Many importance samples for each example, computed in chunks so that memory stays flat."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from iwae_dist import rng
from iwae_dist.estimators.log_weights import sample_log_weights, sample_noise
from iwae_dist.model.cost import measure_cost
from iwae_dist.model.iwae import IWAE, Densities
from iwae_dist.runtime import compilation
from iwae_dist.runtime.precision import autocast

# Values in a chunk's largest tensor: on the CPU a chunk should stay in cache, on a GPU it should fill the device.
CHUNK_VALUES = {"cpu": 2**20, "cuda": 2**28}
CHUNKS_PER_ROUND = {"cpu": 256, "cuda": 32}
MAX_ROUND_ROWS = 4096


class Chunk(NamedTuple):
    densities: Densities
    eps: Tensor  # (b, c, all layers' latents)
    keys: Tensor  # (b, c): from which eps came
    rows: slice  # among the caller's examples


def _sample_chunk(model: IWAE, x: Tensor, key: Tensor, start: Tensor, k: int, precision: str) -> Tensor:
    with autocast(x.device, precision):
        densities = model.condition_on(x)
        samples = sample_log_weights(densities, sample_noise(densities, key, k, start))
    return torch.stack([samples.log_likelihood, samples.log_ratio])


class ImportanceSampler:
    """k samples for each example. Chunking changes no sample, because each has its own key."""

    def __init__(self, model: IWAE, k: int, precision: str = "fp32", example_count: int = MAX_ROUND_ROWS) -> None:
        """`example_count` bounds a chunk's rows, so that a compiled chunk is not mostly padding."""
        self.model, self.k, self.precision, self.cost = model, k, precision, measure_cost(model)
        device_type = "cuda" if model.device.type == "cuda" else "cpu"
        sample_count = max(1, CHUNK_VALUES[device_type] // self.cost.largest_per_sample)
        self.chunk_k = divide_evenly(k, sample_count)
        self.chunk_rows = divide_evenly(example_count, min(sample_count // self.chunk_k, MAX_ROUND_ROWS))
        # Callers take this many examples at a time: few enough to keep their (n, k) tables small.
        chunk_count = min(CHUNKS_PER_ROUND[device_type] * self.chunk_k // k, MAX_ROUND_ROWS // self.chunk_rows)
        self.round_rows = self.chunk_rows * max(1, chunk_count)
        self.starts = torch.arange(0, k, self.chunk_k, dtype=torch.int32, device=model.device)
        self.is_compiled, self._sample_chunk = False, _sample_chunk

    @torch.no_grad()
    def compile(self, compile_mode: str | bool, example_count: float) -> str | None:
        """Compile, if `compile_mode` asks for it or `example_count` examples repay it. Else returns the reason."""
        model, chunk_count = self.model, example_count / self.chunk_rows * len(self.starts)
        value_count = self.cost.count_values(self.chunk_rows, self.chunk_k)
        workload = compilation.Workload(chunk_count, self.cost.operation_count, value_count)
        if reason := compilation.get_evaluation_skip_reason(compile_mode, model.device, workload):
            return reason
        function = compilation.compile_function(_sample_chunk, model.device)
        x, key = model.data_mean.repeat(self.chunk_rows, 1), self.starts.new_zeros(self.chunk_rows)
        arguments = (model, x, key, self.starts[0].clone(), self.chunk_k, self.precision)
        if not (reason := compilation.try_compilation(lambda: function(*arguments))):
            self.is_compiled, self._sample_chunk = True, function
        return reason

    @torch.no_grad()
    def sample_terms(self, x: Tensor, key: Tensor) -> Tensor:
        """x (n, D), key (n,) -> (2, n, k): log p(x | z) and log p(z) - log q(z | x), whose sum is log w."""
        row_count = len(x)
        if self.is_compiled and row_count:  # one shape, one compilation: pad the last chunk with repeated rows
            index = torch.arange(row_count + -row_count % self.chunk_rows, device=x.device) % row_count
            x, key = x[index], key[index]
        terms = x.new_empty(2, len(x), len(self.starts), self.chunk_k)
        for rows in self._split_rows(len(x)):
            for column, start in enumerate(self.starts):
                inputs = x[rows], key[rows], start
                if self.is_compiled:  # compiled code is specialized to aligned inputs, which a view need not be
                    inputs = x[rows].clone(), key[rows].clone(), start.clone()
                terms[:, rows, column] = self._sample_chunk(self.model, *inputs, self.chunk_k, self.precision)
        return terms.flatten(2)[:, :row_count, : self.k]

    @torch.no_grad()
    def compute_expectation(self, x: Tensor, key: Tensor, evaluate: Callable[[Chunk], tuple[Tensor, Tensor]]) -> Tensor:
        """(n, V): a self-normalized mean over the samples.

        `evaluate` gives a chunk's log-weights (b, c) and values (b, c, V).
        """
        means = []
        for rows in self._split_rows(len(x)):
            with autocast(x.device, self.precision):
                densities = self.model.condition_on(x[rows])
            log_total, mean = x.new_full((len(x[rows]), 1), -math.inf), x.new_zeros(())
            for start in range(0, self.k, self.chunk_k):
                keys = rng.split_keys(key[rows], min(self.chunk_k, self.k - start), start)
                eps = rng.sample_normal(keys, sum(self.model.latent_sizes))
                with autocast(x.device, self.precision):
                    log_w, values = evaluate(Chunk(densities, eps, keys, rows))
                v = torch.cat([log_total, log_w], 1).softmax(1)
                mean = v[:, :1] * mean + (v[:, None, 1:] @ values)[:, 0]
                log_total = torch.logaddexp(log_total, log_w.logsumexp(1, keepdim=True))
            means.append(mean)
        return torch.cat(means)

    def _split_rows(self, row_count: int) -> Iterator[slice]:
        return (slice(start, start + self.chunk_rows) for start in range(0, row_count, self.chunk_rows))


def divide_evenly(total: int, limit: int) -> int:
    """The size of the fewest equal parts of at most `limit` that cover `total`."""
    return math.ceil(total / math.ceil(total / limit))
