"""Networks for images: residual convolutions over a grid of 4x4 patches, around a dense residual network."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from iwae_dist.config import ModelConfig
from iwae_dist.errors import UserError
from iwae_dist.model.networks import ACTIVATIONS, Linear, Residual, build_dense

PATCH = 4


def get_grid_size(shape: tuple[int, ...]) -> tuple[int, int]:
    if len(shape) != 3:
        raise UserError(f"a convolutional model.network takes images, not examples of shape {shape}")
    return math.ceil(shape[1] / PATCH), math.ceil(shape[2] / PATCH)


class ToPatches(nn.Module):
    """(..., C * H * W) -> (..., rows, columns, 16 C), with zeros below and to the right of the image."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, input: Tensor) -> Tensor:
        _, height, width = self.shape
        image = F.pad(input.unflatten(-1, self.shape), (0, -width % PATCH, 0, -height % PATCH))
        return F.pixel_unshuffle(image, PATCH).movedim(-3, -1)


class FromPatches(nn.Module):
    """The inverse of ToPatches, plus a bias for each value."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape, self.bias = shape, nn.Parameter(torch.zeros(math.prod(shape)))

    def forward(self, input: Tensor) -> Tensor:
        _, height, width = self.shape
        image = F.pixel_shuffle(input.movedim(-1, -3), PATCH)[..., :height, :width]
        return image.flatten(-3) + self.bias.to(input.dtype)


class Conv(nn.Conv2d):
    """3x3, over (..., rows, columns, channels)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, input: Tensor) -> Tensor:
        output = super().forward(input.reshape(-1, *input.shape[-3:]).movedim(-1, 1))
        return output.movedim(1, -1).reshape(*input.shape[:-1], self.out_channels)


def _build_blocks(config: ModelConfig) -> list[nn.Module]:
    n, activation = config.channels, ACTIVATIONS[config.activation]
    blocks = [Residual(nn.LayerNorm(n), Conv(n, n), activation(), Linear(n, n)) for _ in range(config.conv_depth)]
    return [*blocks, nn.LayerNorm(n), activation()]


def build_encoder(config: ModelConfig, shape: tuple[int, ...], outputs: int) -> nn.Sequential:
    patch_count = math.prod(get_grid_size(shape))
    return nn.Sequential(
        ToPatches(shape),
        nn.Sequential(Conv(shape[0] * PATCH**2, config.channels), *_build_blocks(config)),
        nn.Flatten(-3),
        build_dense(config, patch_count * config.channels, config.widths[0], config.encoder_depth, outputs),
    )


def build_decoder(config: ModelConfig, inputs: int, shape: tuple[int, ...]) -> nn.Sequential:
    rows, columns = get_grid_size(shape)
    return nn.Sequential(
        build_dense(config, inputs, config.widths[0], config.decoder_depth, rows * columns * config.channels),
        nn.Unflatten(-1, (rows, columns, config.channels)),
        nn.Sequential(*_build_blocks(config), Conv(config.channels, shape[0] * PATCH**2)),
        FromPatches(shape),
    )
