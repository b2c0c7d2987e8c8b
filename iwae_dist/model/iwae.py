"""A model is its densities: a proposal, a prior and a likelihood. It knows no estimator."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from iwae_dist.data.schema import OUTLIER_LIMIT, Schema
from iwae_dist.model.likelihoods import Likelihood
from iwae_dist.model.networks import call_frozen
from iwae_dist.model.priors import log_normal
from iwae_dist.model.proposals import GaussianProposal, Latents, build_proposal, split_gaussian


class Components(NamedTuple):
    encoders: list[nn.Module]  # one for each stochastic layer: (..., size below) -> (..., 2 Z)
    decoders: list[nn.Module]  # (..., Z) -> the parameters of the layer below
    prior: nn.Module
    likelihood: Likelihood
    latent_sizes: tuple[int, ...]
    is_builtin: bool = True  # false with a user's modules, which may have Python side effects
    has_full_covariance: bool = False  # of q(z_1 | x), whose encoder then has more outputs


class IWAE(nn.Module):
    """p(z_L) p(z_L-1 | z_L) ... p(x | z_1), with the proposal q(z_1 | x) q(z_2 | z_1) ... q(z_L | z_L-1)."""

    input_shift: Tensor
    input_scale: Tensor
    data_mean: Tensor
    log_data_scale: Tensor

    def __init__(self, components: Components, schema: Schema) -> None:
        super().__init__()
        self.shape, self.size = schema.shape, math.prod(schema.shape)
        self.latent_sizes, self.is_builtin = components.latent_sizes, components.is_builtin
        self.has_full_covariance = components.has_full_covariance
        self.likelihood, self.prior = components.likelihood, components.prior
        self.encoders, self.decoders = nn.ModuleList(components.encoders), nn.ModuleList(components.decoders)
        self.register_buffer("input_shift", torch.zeros(self.size))
        self.register_buffer("input_scale", torch.ones(self.size))
        self.register_buffer("data_mean", torch.zeros(self.size))
        self.set_schema(schema)

    def set_schema(self, schema: Schema) -> None:
        """The model takes standardized values, and its densities are in the data's own units."""
        self.schema, self.is_standardized = schema, schema.kind == "reals" and schema.scale is not None
        log_scale = schema.scale.log() if self.is_standardized and schema.scale is not None else torch.zeros(self.size)
        self.register_buffer("log_data_scale", log_scale.to(self.data_mean), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.data_mean.device

    @property
    def has_batch_norm(self) -> bool:
        return any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in self.modules())

    def condition_on(self, x: Tensor) -> "Densities":
        """Do the work that depends on x (B, D) alone."""
        encoder, *upper_encoders = self.encoders
        inputs = (x - self.input_shift) * self.input_scale
        if self.is_standardized:  # any proposal gives a valid bound, and an outlier would overflow this one
            inputs = inputs.clamp(-OUTLIER_LIMIT, OUTLIER_LIMIT)
        proposal = build_proposal(encoder(inputs[:, None]), upper_encoders, self.latent_sizes)
        return Densities(self, proposal, x)

    def sample_latents(self, count: int) -> Latents:
        """(count, size) for each layer, by ancestral sampling from torch's global generator."""
        z = [self.prior.sample(count).to(self.data_mean)]  # type: ignore[operator]
        for decoder in reversed(self.decoders[1:]):
            mean, log_std = split_gaussian(decoder(z[0]))
            z.insert(0, mean + log_std.exp() * torch.randn_like(mean))
        return z

    def sample_examples(self, count: int, mean: bool = False) -> Tensor:
        """(count, D). With `mean`, the means of p(x | z)."""
        distributions = map(self.predict, self.sample_latents(count)[0].split(1024))
        return torch.cat([values.mean if mean else values.sample() for values in distributions])

    def predict(self, z: Tensor) -> torch.distributions.Distribution:
        """z_1 (..., Z_1) -> p(x | z_1), as one distribution for each of the D values."""
        return self.likelihood.get_distribution(self.run_decoder(z))

    def run_decoder(self, z: Tensor) -> Tensor:
        return self.decoders[0](z).to(self.data_mean.dtype)

    def get_parameter_groups(self) -> tuple[dict[str, nn.Parameter], dict[str, nn.Parameter]]:
        """The trainable parameters by name: the networks' weight matrices, and the rest."""
        networks = {*self.encoders.parameters(), *self.decoders.parameters()}
        trainable = {name: weight for name, weight in self.named_parameters() if weight.requires_grad}
        matrices = {name: weight for name, weight in trainable.items() if weight.ndim > 1 and weight in networks}
        return matrices, {name: weight for name, weight in trainable.items() if name not in matrices}


@dataclass(frozen=True)
class Densities:
    """The densities of B examples. Each method takes any latents z, and returns (B, k)."""

    model: IWAE
    proposal: GaussianProposal
    x: Tensor
    is_frozen: bool = False

    def freeze(self) -> "Densities":
        """The same densities, with no gradient to the parameters of the prior and the likelihood."""
        return replace(self, is_frozen=True)

    def log_prior(self, z: Latents) -> Tensor:
        log_p = self._bind(self.model.prior)(z[-1])
        for layer in range(1, len(z)):
            output = self._bind(self.model.decoders[layer])(z[layer])
            log_p = log_p + log_normal(z[layer - 1], *split_gaussian(output)).sum(-1)
        return log_p

    def log_likelihood(self, z: Latents) -> Tensor:
        model = self.model
        log_p = self._bind(model.likelihood)(self._bind(model.decoders[0])(z[0]), self.x[:, None])
        return log_p - model.log_data_scale.sum() if model.is_standardized else log_p

    def predict_masked(self, z: Latents, mask: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """The log-likelihood of the values outside `mask` (B, D), and statistics to impute from. `key` is (B, k)."""
        model, mask = self.model, mask[:, None]
        log_p, statistics = model.likelihood.predict_masked(model.run_decoder(z[0]), self.x[:, None], mask, key)
        return (log_p - model.log_data_scale).masked_fill(mask, 0).sum(-1), statistics

    def _bind(self, module: nn.Module) -> Callable[..., Tensor]:
        return (lambda *inputs: call_frozen(module, *inputs)) if self.is_frozen else module
