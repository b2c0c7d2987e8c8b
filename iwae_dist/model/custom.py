"""A user's encoder, decoder and prior, adapted to the interfaces of the built-in ones."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from iwae_dist.errors import UserError, summarize_error
from iwae_dist.model.iwae import Components
from iwae_dist.model.likelihoods import LIKELIHOODS
from iwae_dist.model.networks import use_mode
from iwae_dist.model.priors import NormalPrior
from iwae_dist.runtime.precision import autocast

PROBE_ROWS = 2


class CustomEncoder(nn.Module):
    def __init__(self, module: nn.Module, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.module, self.shape = module, shape

    def forward(self, x: Tensor) -> Tensor:
        """(..., D) -> (..., 2 Z)."""
        mean, log_variance = self.module(x.reshape(-1, *self.shape))
        return torch.cat([mean, log_variance], -1).view(*x.shape[:-1], -1)


class CustomDecoder(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, z: Tensor) -> Tensor:
        """(..., Z) -> (..., channels * D)."""
        return self.module(z.reshape(-1, z.shape[-1])).reshape(*z.shape[:-1], -1)


class CustomPrior(nn.Module):
    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module

    def forward(self, z: Tensor) -> Tensor:
        with autocast(z.device, "fp32"):  # a density, so never in 16 bits
            return self.module.log_prob(z.reshape(-1, z.shape[-1])).view(z.shape[:-1])

    def sample(self, count: int) -> Tensor:
        return self.module.sample((count,) if isinstance(self.module, Distribution) else count)


@torch.no_grad()
def adapt_components(
    encoder: nn.Module, decoder: nn.Module, shape: tuple[int, ...], likelihood_name: str, prior: Any
) -> Components:
    """Runs each module once, to find the latent size and to refuse a wrong output shape before any training."""
    if likelihood_name not in LIKELIHOODS:
        raise UserError(f"likelihood must be one of {', '.join(LIKELIHOODS)}, not {likelihood_name!r}")
    if not (isinstance(encoder, nn.Module) and isinstance(decoder, nn.Module)):
        raise UserError("encoder and decoder must be instances of torch.nn.Module")
    size, likelihood = math.prod(shape), LIKELIHOODS[likelihood_name](math.prod(shape))
    like = next(encoder.parameters(), torch.empty(0))
    output = _probe("encoder", encoder, encoder, like.new_zeros(PROBE_ROWS, *shape))
    actual = _get_shapes(output)
    if not (
        isinstance(actual, list) and len(actual) == 2 and actual[0] == actual[1] and actual[0][:-1] == (PROBE_ROWS,)
    ):
        raise UserError(
            f"the encoder must return (mean, log_variance), each of shape ({PROBE_ROWS}, Z) for {PROBE_ROWS} "
            f"examples, not {actual}"
        )
    z = torch.zeros_like(output[0])

    channels, actual = likelihood.channels, _get_shapes(_probe("decoder", decoder, decoder, z))
    expected = [
        (PROBE_ROWS, channels * shape[0], *shape[1:]),
        (PROBE_ROWS, channels * size),
        (PROBE_ROWS, channels, *shape),
    ]
    if actual not in expected:
        raise UserError(
            f"for {PROBE_ROWS} latents and the {likelihood_name} likelihood, the decoder must return shape "
            f"{expected[0]} or {expected[1]}, not {actual}"
        )
    if prior is not None:
        if not (hasattr(prior, "log_prob") and hasattr(prior, "sample")):
            raise UserError("the prior must have the methods log_prob(z) and sample(count)")
        if (actual := _get_shapes(_probe("prior", prior, prior.log_prob, z))) != (PROBE_ROWS,):
            raise UserError(
                f"for z of shape {tuple(z.shape)}, prior.log_prob must return shape {(PROBE_ROWS,)}, not {actual}"
            )
    prior = NormalPrior(z.shape[1]) if prior is None else CustomPrior(prior)
    return Components(
        [CustomEncoder(encoder, shape)], [CustomDecoder(decoder)], prior, likelihood, (z.shape[1],), is_builtin=False
    )


def _probe(name: str, owner: Any, function: Any, inputs: Tensor) -> Any:
    try:
        with use_mode(owner if isinstance(owner, nn.Module) else nn.Module(), training=False):
            return function(inputs)
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"the {name} fails on an input of shape {tuple(inputs.shape)}: {summarize_error(error)}"
        ) from error


def _get_shapes(output: Any) -> Any:
    if isinstance(output, tuple | list):
        return list(map(_get_shapes, output))
    return tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
