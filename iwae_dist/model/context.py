"""Autoregressive context: p(x | z) as a product of p(x_i | z, earlier neighbours of i), in the order (C, H, W).

A small network maps a pixel's earlier neighbours to coefficients, which adjust the decoder's output there:

    output * (1 + gain) + bias + sum of weight * feature

One feature is the pixel's response, which is the decoder's last output channel and depends on z alone. The others are
the adjacent neighbours' residuals: their value minus their prediction from z.

The coefficients do not depend on z, so they are computed once for an example and serve all k samples.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, distributions, nn

from iwae_dist import rng
from iwae_dist.model.likelihoods import ALL_POSITIONS, Bernoulli, Likelihood, ValueLikelihood
from iwae_dist.runtime.precision import autocast

# (channel, row, column) offsets, each to an earlier pixel.
ADJACENT = [(0, 0, -1), (0, -1, -1), (0, -1, 0), (0, -1, 1)]
DISTANT = [(0, 0, -2), (0, -1, -2), (0, -1, 2), *((0, -2, column) for column in range(-2, 3))]
EARLIER_CHANNELS = [(-1, 0, 0), (-2, 0, 0), (-1, 0, -1), (-1, -1, 0)]
ROW_LAG = 3  # in sampling, a row runs this many columns behind the one above, whose pixels it needs
MAX_INPUT = 8.0  # real values have no bound, and unbounded coefficients would make a sampled image overflow
WIDTH_FOR_BITS, WIDTH = 64, 32  # for bits, a CPU runs the network on each possible pattern, not on each pixel
# Most pixels share one pattern, and consecutive additions to one address serialize the backward scatter_add.
TABLE_COPIES = 4


class PixelContext(Likelihood):
    is_inside: Tensor  # (neighbours, D): 0 where the offset leaves the image
    patterns: Tensor  # (neighbours, 2 ** neighbours): every pattern of bits, where they are looked up

    def __init__(self, base: ValueLikelihood, shape: tuple[int, ...]) -> None:
        """A flat example is one row of pixels."""
        super().__init__(0)
        self.base, self.channels, self.size = base, base.channels + 1, math.prod(shape)
        self.output_size = self.channels * self.size
        self.shape = channel_count, height, width = math.prod(shape[:-2]), math.prod(shape[-2:-1]), shape[-1]
        adjacent = ADJACENT + EARLIER_CHANNELS * (channel_count > 1)
        offsets, self.adjacent_count = adjacent + DISTANT, len(adjacent)
        self.lags = [max(1, -(channel * height + row) * width - column) for channel, row, column in offsets]
        grid = torch.stack(torch.meshgrid(*map(torch.arange, self.shape), indexing="ij"), -1).view(-1, 3)
        targets = grid + torch.tensor(offsets)[:, None]
        self.register_buffer(
            "is_inside", ((targets >= 0) & (targets < torch.tensor(self.shape))).all(-1).float(), False
        )

        self.has_patterns = isinstance(base, Bernoulli) and channel_count == 1
        bits = torch.arange(2 ** len(offsets) * self.has_patterns) >> torch.arange(len(offsets))[:, None]
        self.register_buffer("patterns", (bits & 1).float(), persistent=False)
        coefficient_count = len(adjacent) + 1 + 2 * base.channels
        sizes = [len(offsets), *[WIDTH_FOR_BITS if self.has_patterns else WIDTH] * 2, coefficient_count]
        # The last layer starts at zero, and so the model as one with independent pixels.
        scales = [(2 / sizes[0]) ** 0.5, (2 / sizes[1]) ** 0.5, 0]
        self.weights = nn.ParameterList(
            scale * torch.randn(outputs, inputs)
            for scale, (inputs, outputs) in zip(scales, pairwise(sizes), strict=True)
        )
        self.biases = nn.ParameterList(torch.zeros(size, 1) for size in sizes[1:])

    def fit(self, mean: Tensor) -> None:
        self.base.fit(mean)

    def initialize_bias(self, bias: Tensor, mean: Tensor) -> None:
        self.base.initialize_bias(bias[: -self.size], mean)

    def forward(self, output: Tensor, x: Tensor) -> Tensor:
        return self.base(self.adjust_output(output, x), x)

    def get_distribution(self, output: Tensor) -> distributions.Distribution:
        return ContextDistribution(self, output)

    def predict_mean(self, output: Tensor, key: Tensor) -> Tensor:
        return self.sample_pixels(output, rng.sample_uniform(key, self.size))[1]

    def predict_masked(self, output: Tensor, x: Tensor, mask: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """Masked pixels are sampled, because the observed ones after them depend on them."""
        completed, means = self.sample_pixels(output, rng.sample_uniform(key, self.size), x, mask)
        # After the last observed pixel, no weight depends on a sample, so its mean can replace it.
        is_trailing = (~mask).flip(-1).cumsum(-1).flip(-1) == 0
        return self.get_distribution(output).log_prob(completed), means.where(is_trailing, completed)

    def adjust_output(self, output: Tensor, x: Tensor) -> Tensor:
        """The decoder's output (..., channels * D) -> the base likelihood's input, given the pixels x (..., D)."""
        output = output.to(x.dtype)
        padded_residuals = self._pad(x - self._get_location(output))
        return self._adjust(output, self._pad(x), padded_residuals, ALL_POSITIONS, self._build_table())

    @torch.no_grad()
    def sample_pixels(
        self, output: Tensor, u: Tensor, x: Tensor | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Uniform noise u (..., D) -> an image, and each pixel's conditional mean along it. Unmasked x is kept."""
        location, table = self._get_location(output), self._build_table()
        padded, padded_residuals, means = self._pad(0 * location), self._pad(0 * location), torch.zeros_like(location)
        image, residuals = padded[..., -self.size :], padded_residuals[..., -self.size :]
        for positions in self._iterate_waves():
            adjusted = self._adjust(output, padded, padded_residuals, positions, table)
            values = self.base.get_distribution(adjusted, positions)
            pixels = self.base.compute_quantile(values, u[..., positions])
            pixels = pixels if x is None or mask is None else pixels.where(mask[..., positions], x[..., positions])
            image[..., positions], means[..., positions] = pixels, values.mean
            residuals[..., positions] = pixels - location[..., positions]
        return image.contiguous(), means

    def _iterate_waves(self) -> Iterator[slice]:
        """Diagonals of pixels that do not depend on each other, in an order in which they can be sampled."""
        channel_count, height, width = self.shape
        for channel in range(channel_count):
            for wave in range(ROW_LAG * (height - 1) + width):
                rows = [row for row in range(height) if 0 <= wave - ROW_LAG * row < width]
                if index := [(channel * height + row) * width + wave - ROW_LAG * row for row in rows]:
                    yield slice(index[0], index[-1] + 1, max(1, width - ROW_LAG))

    def _get_location(self, output: Tensor) -> Tensor:
        return self.base.get_location(output[..., : -self.size])

    def _pad(self, values: Tensor) -> Tensor:
        """Compiled, `cat` stores the result, where `F.pad` would test the bounds at each neighbour's load."""
        return torch.cat([values.new_zeros(*values.shape[:-1], max(self.lags)), values], -1)

    def _take_neighbours(self, padded: Tensor, positions: slice, count: int) -> list[Tensor]:
        """The first `count` neighbours of the pixels at `positions`, each (..., positions)."""
        return [padded[..., -self.size - lag : -lag][..., positions] for lag in self.lags[:count]]

    def _adjust(
        self, output: Tensor, padded: Tensor, padded_residuals: Tensor, positions: slice, table: Tensor | None
    ) -> Tensor:
        is_inside, count = self.is_inside[:, positions], self.adjacent_count
        neighbours = list(map(torch.mul, self._take_neighbours(padded, positions, len(self.lags)), is_inside))
        coefficients = self._compute_coefficients(neighbours, table).to(output.dtype).unbind()
        weights, gains, biases = coefficients[: count + 1], coefficients[count + 1 :: 2], coefficients[count + 2 :: 2]
        *parts, response = output.unflatten(-1, (self.channels, -1))[..., positions].unbind(-2)
        parts = [part * (1 + gain) + bias for part, gain, bias in zip(parts, gains, biases, strict=True)]
        residuals = self._take_neighbours(padded_residuals, positions, count)
        features = [response, *map(torch.mul, residuals, self.base.output_per_unit * is_inside)]
        parts[0] = sum(map(torch.mul, weights, features), parts[0])
        return torch.cat(parts, -1)

    def _build_table(self) -> Tensor | None:
        """(coefficients, copies of each pattern). Not on a GPU, where a lookup's gradient sums in no fixed order."""
        if not (self.has_patterns and self.patterns.is_cpu):
            return None
        with autocast(self.patterns.device, "fp32"):  # too small a product to gain from 16 bits
            return torch.stack([self._run_network(self.patterns)] * TABLE_COPIES, -1).flatten(1)

    def _compute_coefficients(self, neighbours: list[Tensor], table: Tensor | None) -> Tensor:
        """Each neighbour's values (...) -> (coefficients, ...)."""
        shape = neighbours[0].shape
        if self.has_patterns:
            neighbours = [values.round() for values in neighbours]
        if table is not None:
            copy_index = torch.arange(shape[-1]) % TABLE_COPIES
            index = sum((bit * (TABLE_COPIES << power) for power, bit in enumerate(neighbours)), copy_index)
            return table.gather(1, index.long().flatten().expand(len(table), -1)).unflatten(1, shape)
        return self._run_network(torch.stack(neighbours).flatten(1)).unflatten(1, shape)

    def _run_network(self, neighbours: Tensor) -> Tensor:
        """(neighbours, n) -> (coefficients, n). With the features first, each coefficient is a contiguous image."""
        hidden = self.weights[0] @ (2 * neighbours - 1).clamp(-MAX_INPUT, MAX_INPUT) + self.biases[0]
        for layer in (1, 2):
            hidden = self.weights[layer] @ F.silu(hidden) + self.biases[layer]
        return hidden


class ContextDistribution(distributions.Distribution):
    """Batch shape (..., D). `log_prob` gives each pixel's conditional, so that their sum is the image's."""

    arg_constraints: ClassVar[dict] = {}  # type: ignore[misc]

    def __init__(self, likelihood: PixelContext, output: Tensor) -> None:
        self.likelihood, self.output = likelihood, output
        super().__init__(torch.Size([*output.shape[:-1], likelihood.size]), validate_args=False)

    @property
    def mean(self) -> Tensor:
        """Each pixel's conditional mean along one sampled image."""
        return self._sample_pixels(())[1]

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._sample_pixels(sample_shape)[0]

    def log_prob(self, value: Tensor) -> Tensor:
        value = value.to(self.output)
        return self.likelihood.base.get_distribution(self.likelihood.adjust_output(self.output, value)).log_prob(value)

    def _sample_pixels(self, sample_shape: Any) -> tuple[Tensor, Tensor]:
        u = torch.rand(self._extended_shape(sample_shape), device=self.output.device).clamp(min=1e-7)
        return self.likelihood.sample_pixels(self.output.expand(*sample_shape, *self.output.shape), u)
