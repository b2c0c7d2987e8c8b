"""A batch's loss as a function of the flat parameter buffers: the module that DDP wraps."""

import torch
from torch import Tensor, nn
from torch.func import functional_call

from iwae_dist import rng
from iwae_dist.config import ObjectiveConfig
from iwae_dist.estimators.log_weights import sample_noise
from iwae_dist.estimators.objectives import Bound, compute_resampled_surrogate, compute_surrogate
from iwae_dist.model.iwae import IWAE
from iwae_dist.runtime.precision import DTYPES, autocast
from iwae_dist.training.optimizer import FlatParameters


class Surrogate(nn.Module):
    """The objective as a module's forward pass, which is the only method that `functional_call` can call."""

    def __init__(self, model: IWAE, bound: Bound | None = None) -> None:
        super().__init__()
        self.model, self.bound = model, bound

    def forward(self, x: Tensor, key: Tensor, objective: ObjectiveConfig, kl_weight: Tensor) -> tuple[Tensor, Tensor]:
        densities = self.model.condition_on(x)
        eps = sample_noise(densities, key, objective.sample_count)
        if not objective.resample:
            return compute_surrogate(densities, eps, objective, kl_weight, self.bound)
        u = rng.sample_uniform(rng.split_keys(key, 1, start=objective.k)[:, 0], 1)  # from a key that no sample has
        return compute_resampled_surrogate(densities, eps, u, objective, kl_weight)


class Loss(nn.Module):
    def __init__(self, surrogate: Surrogate, groups: dict[str, FlatParameters], precision: str) -> None:
        super().__init__()
        self.groups, self.precision = nn.ModuleDict(groups), precision
        self.__dict__["surrogate"] = surrogate  # not a submodule, so that DDP sees the flat buffers alone

    def forward(
        self, x: Tensor, key: Tensor, weight: Tensor, objective: ObjectiveConfig, kl_weight: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        """x (B, D), key and weight (B,) -> the loss times `scale`, and (sum of bounds, example count)."""
        surrogate: Surrogate = self.surrogate  # type: ignore[assignment]
        parameters: dict[str, Tensor] = {}
        for group_name, group in self.groups.items():
            assert isinstance(group, FlatParameters)
            weights: Tensor = group.weights
            if group_name == "matrices" and surrogate.model.is_builtin:  # one cast, where autocast makes one for each
                weights = weights.to(DTYPES[self.precision])
            parameters |= {f"model.{name}": view for name, view in group.unflatten(weights).items()}
        with autocast(x.device, self.precision):
            target, bound = functional_call(surrogate, parameters, (x, key, objective, kl_weight))
        loss, is_real = -(target * weight).sum(), (weight > 0).double()
        totals = torch.stack([(bound * is_real).sum(), is_real.sum()])
        # An infinite loss can have a finite gradient. As NaN, the all-reduce tells every rank of it.
        return loss * torch.where(loss.isfinite(), scale, torch.nan), totals
