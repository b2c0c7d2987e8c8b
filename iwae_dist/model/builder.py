"""The built-in architectures, from a config."""

import math

import torch
from torch import Tensor, nn

from iwae_dist.config import ModelConfig
from iwae_dist.data.schema import Schema
from iwae_dist.errors import UserError
from iwae_dist.model import convolutional
from iwae_dist.model.context import PixelContext
from iwae_dist.model.iwae import IWAE, Components
from iwae_dist.model.likelihoods import LIKELIHOODS, Likelihood, ValueLikelihood
from iwae_dist.model.mixed import Mixed, TableFeatures
from iwae_dist.model.networks import build_dense
from iwae_dist.model.priors import MixturePrior, NormalPrior
from iwae_dist.model.proposals import count_encoder_outputs


def build_components(config: ModelConfig, schema: Schema) -> Components:
    """Initial weights come from torch's global generator."""
    shape, input_size, top_size = schema.shape, math.prod(schema.shape), config.latents[-1]
    if config.context and schema.columns:
        raise UserError("model.context is for images and arrays, not for tables")
    likelihood: Likelihood = Mixed(schema) if schema.columns else LIKELIHOODS[schema.likelihood](input_size)
    if config.context and isinstance(likelihood, ValueLikelihood):
        likelihood = PixelContext(likelihood, shape)
    prior = MixturePrior(top_size, config.components) if config.prior == "mixture" else NormalPrior(top_size)
    encoders: list[nn.Module] = []
    decoders: list[nn.Module] = []
    output_size, is_full = likelihood.output_size, config.covariance == "full"
    for layer, latent_size in enumerate(config.latents):
        width = config.widths[layer % len(config.widths)]
        encoder_outputs = count_encoder_outputs(latent_size, is_full and not layer)
        has_final_norm = bool(layer or not schema.columns)  # it would bound a table's values
        if config.network == "conv" and not layer:
            encoders.append(convolutional.build_encoder(config, shape, encoder_outputs))
        elif schema.columns and not layer:
            features = TableFeatures(schema)
            dense = build_dense(config, features.size, width, config.encoder_depth, encoder_outputs, has_final_norm)
            encoders.append(nn.Sequential(features, dense))
        else:
            encoders.append(build_dense(config, input_size, width, config.encoder_depth, encoder_outputs))
        if config.has_convolutions and not layer:
            output_shape = (likelihood.channels * shape[0], *shape[1:])
            decoders.append(convolutional.build_decoder(config, latent_size, output_shape))
        else:
            decoders.append(build_dense(config, latent_size, width, config.decoder_depth, output_size, has_final_norm))
        input_size, output_size = latent_size, 2 * latent_size
    return Components(encoders, decoders, prior, likelihood, config.latents, has_full_covariance=is_full)


@torch.no_grad()
def initialize_model(model: IWAE, config: ModelConfig, mean: Tensor) -> None:
    """Adapt a new built-in model to the mean training example (D,)."""
    model.likelihood.fit(mean)
    if config.center:
        model.input_shift.copy_(mean)
    if config.init == "glorot":
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)
        *_, output_bias = model.decoders[0].parameters()
        model.likelihood.initialize_bias(output_bias, mean)
