"""The posterior in the space of the encoder's noise, where the adaptive and annealed estimators work.

The proposal maps eps to z one to one, so the posterior of eps is proportional to w(eps) N(eps; 0, I). There the encoder
is the standard normal, whatever the model's depth, prior or likelihood.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from iwae_dist.errors import UserError
from iwae_dist.estimators.importance import CHUNK_VALUES, MAX_ROUND_ROWS, divide_evenly
from iwae_dist.estimators.log_weights import sample_log_weights
from iwae_dist.model.cost import measure_cost
from iwae_dist.model.iwae import IWAE
from iwae_dist.runtime import compilation
from iwae_dist.runtime.precision import autocast

MAX_LATENT_SIZE = 4096
MAX_GRADIENT_CHUNK_VALUES = 2**25  # the backward pass keeps every activation


def _compute_terms(model: IWAE, x: Tensor, eps: Tensor, precision: str) -> Tensor:
    with autocast(x.device, precision):
        samples = sample_log_weights(model.condition_on(x), eps)
    return torch.stack([samples.log_likelihood, samples.log_ratio])


class NoiseSpaceSampler:
    """The interface of `ImportanceSampler`, for estimators that follow log w's gradient, `width` points at a time."""

    def __init__(self, model: IWAE, k: int, precision: str, example_count: int, width: int, pass_count: float) -> None:
        """`pass_count` is the number of forward and backward passes that a chunk takes."""
        self.model, self.k, self.precision, self.width, self.pass_count = model, k, precision, width, pass_count
        self.cost, self.latent_size = measure_cost(model), sum(model.latent_sizes)
        if self.latent_size > MAX_LATENT_SIZE:
            raise UserError(f"this eval.method takes at most {MAX_LATENT_SIZE} latents, not {self.latent_size}")
        budget = min(CHUNK_VALUES["cuda" if model.device.type == "cuda" else "cpu"], MAX_GRADIENT_CHUNK_VALUES)
        row_values = max(width * self.cost.largest_per_sample, self.latent_size**2, k)
        self.round_rows = divide_evenly(example_count, max(1, min(budget // row_values, MAX_ROUND_ROWS)))
        self.is_compiled, self._compute_terms = False, _compute_terms

    def compile(self, compile_mode: str | bool, example_count: float) -> str | None:
        model, value_count = self.model, self.cost.count_values(self.round_rows, self.width)
        call_count = self.pass_count * example_count / self.round_rows
        workload = compilation.Workload(call_count / 3, 3 * self.cost.operation_count, 3 * value_count)
        if reason := compilation.get_evaluation_skip_reason(compile_mode, model.device, workload):
            return reason
        self._compute_terms = compilation.compile_function(_compute_terms, model.device)
        with self._freeze_model():
            x = model.data_mean.repeat(self.round_rows, 1)
            eps = x.new_zeros(len(x), self.width, self.latent_size)
            reason = compilation.try_compilation(lambda: (self.compute_terms(x, eps), self.compute_gradient(x, eps)))
        self.is_compiled, self._compute_terms = not reason, _compute_terms if reason else self._compute_terms
        return reason

    def sample_terms(self, x: Tensor, key: Tensor) -> Tensor:
        """x (n, D), key (n,) -> (2, n, k): log p(x | z), and the rest of log w."""
        return torch.cat([self.sample_chunk(*chunk)[:, :count] for count, chunk in self.iterate_chunks(x, key)], 1)

    def iterate_chunks(self, *tensors: Tensor) -> Iterator[tuple[int, list[Tensor]]]:
        """Each chunk's row count, and its rows of `tensors`: padded to one shape, if that is compiled."""
        with self._freeze_model():
            for index in torch.arange(len(tensors[0]), device=self.model.device).split(self.round_rows):
                padded = (
                    index[torch.arange(self.round_rows, device=index.device) % len(index)]
                    if self.is_compiled
                    else index
                )
                yield len(index), [tensor[padded] for tensor in tensors]

    def sample_chunk(self, x: Tensor, key: Tensor) -> Tensor:
        raise NotImplementedError

    def compute_terms(self, x: Tensor, eps: Tensor) -> Tensor:
        """x (b, D), eps (b, width, Z) -> (2, b, width)."""
        return self._compute_terms(self.model, x, eps.contiguous(), self.precision)

    def compute_gradient(self, x: Tensor, eps: Tensor) -> tuple[Tensor, Tensor]:
        """The terms, and the gradient of log w (b, width, Z)."""
        with torch.enable_grad():
            eps = eps.contiguous().detach().requires_grad_()
            terms = self.compute_terms(x, eps)
            (gradient,) = torch.autograd.grad(terms, eps, torch.ones_like(terms))
        return terms.detach(), gradient

    @contextmanager
    def _freeze_model(self) -> Iterator[None]:
        """Compiled code would compute the gradient of every parameter that requires one."""
        trainable = [weight for weight in self.model.parameters() if weight.requires_grad]
        with torch.inference_mode(False), torch.no_grad():
            try:
                for weight in trainable:
                    weight.requires_grad_(False)
                yield
            finally:
                for weight in trainable:
                    weight.requires_grad_(True)
