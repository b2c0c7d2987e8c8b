"""What a forward pass costs, measured on a tiny one. It sizes chunks and micro-batches for any model."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from iwae_dist.model.iwae import IWAE
from iwae_dist.model.networks import use_mode


class Cost(NamedTuple):
    operation_count: int
    values_per_example: int  # the sizes of all intermediate tensors, summed: those that do not grow with k
    values_per_sample: int  # and those that do
    largest_per_sample: int  # the largest such tensor

    def count_values(self, example_count: float, k: int) -> float:
        return example_count * (self.values_per_example + k * self.values_per_sample)


_COSTS: WeakKeyDictionary[IWAE, Cost] = WeakKeyDictionary()


class _SizeRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if isinstance(output, Tensor):
            self.sizes.append(output.numel())
        return output


@torch.no_grad()
def _record_sizes(model: IWAE, row_count: int, k: int) -> list[int]:
    x, eps = model.data_mean.expand(row_count, -1), model.data_mean.new_zeros(row_count, k, sum(model.latent_sizes))
    with use_mode(model, training=False), _SizeRecorder() as recorder:
        densities = model.condition_on(x)
        z, _ = densities.proposal.sample(eps)
        densities.log_prior(z), densities.log_likelihood(z)
    return recorder.sizes


def measure_cost(model: IWAE) -> Cost:
    if model not in _COSTS:
        base, more_rows, more_samples = (_record_sizes(model, *probe) for probe in [(2, 1), (3, 1), (2, 2)])
        per_sample = [(more - fewer) // 2 for more, fewer in zip(more_samples, base, strict=False)]
        per_example = sum(more_rows) - sum(base) - sum(per_sample)
        _COSTS[model] = Cost(len(base), per_example, sum(per_sample), max(per_sample))
    return _COSTS[model]
