"""p(x | z): from the decoder's output (..., channels * D) to a density over an example (..., D)."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, distributions, nn

from iwae_dist.model.priors import log_normal

ALL_POSITIONS = slice(None)


class Likelihood(nn.Module):
    channels = 1  # decoder outputs per value
    marginalizes_nan = False  # whether NaN in x is a missing value, which the encoder takes too

    def __init__(self, size: int) -> None:
        super().__init__()
        self.output_size = self.channels * size

    def get_distribution(self, output: Tensor) -> distributions.Distribution:
        """With batch shape (..., D)."""
        raise NotImplementedError

    def forward(self, output: Tensor, x: Tensor) -> Tensor:
        """log p(x | z), summed over the example's values."""
        raise NotImplementedError

    def predict_mean(self, output: Tensor, key: Tensor) -> Tensor:
        """(..., D). `key` (...) is for a likelihood that samples some values to predict others."""
        return self.get_distribution(output).mean

    def predict_masked(self, output: Tensor, x: Tensor, mask: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """Each value's log-probability, to be ignored under `mask`, and the statistics that an imputation averages."""
        values = self.get_distribution(output)
        return values.log_prob(x), values.mean

    def decide(self, statistics: Tensor) -> Tensor:
        """Averaged statistics -> the imputed values (..., D)."""
        return statistics

    def fit(self, mean: Tensor) -> None:
        """Adapt a new model to the mean example (D,)."""

    def initialize_bias(self, bias: Tensor, mean: Tensor) -> None:
        """Set the decoder's output bias from the mean example (D,)."""


class ValueLikelihood(Likelihood):
    """The same family for every value, which is what `PixelContext` builds on."""

    output_per_unit = 1.0  # the change of the first output channel that moves the location by about 1

    def get_distribution(self, output: Tensor, positions: slice = ALL_POSITIONS) -> distributions.Distribution:
        """`output` is that of the values at `positions`."""
        raise NotImplementedError

    def get_location(self, output: Tensor) -> Tensor:
        """(..., D): a cheap prediction of each value."""
        return self.get_distribution(output).mean

    def compute_quantile(self, values: distributions.Distribution, u: Tensor) -> Tensor:
        return values.icdf(u)


class _BernoulliLogProb(torch.autograd.Function):
    """sum(x * logits - softplus(logits)), on the CPU with one logarithm for each block of pixels.

    softplus(l) = relu(l) + log(1 + exp(-|l|)). Each such factor lies in [1, 2], so 112 of them multiply safely in fp32.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, x: Tensor) -> Tensor:
        ctx.save_for_backward(logits, x)
        logits = logits.to(x.dtype)
        if not logits.is_cpu:  # a GPU is bound by memory, and the blocks' second reduction reads the logits again
            return (x * logits - F.softplus(logits)).sum(-1)
        sizes = [n for n in range(1, 113) if x.shape[-1] % n == 0]
        block = max([n for n in sizes if n % 16 == 0] or sizes)  # whole SIMD vectors where possible
        factors = logits.abs().neg_().exp_().add_(1).unflatten(-1, (-1, block))
        return (x * logits).sub_(logits.relu()).sum(-1) - factors.prod(-1).log().sum(-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        logits, x = ctx.saved_tensors
        grad_x = grad[..., None] * logits if ctx.needs_input_grad[1] else None
        return ((x - logits.to(x.dtype).sigmoid()) * grad[..., None]).to(logits.dtype), grad_x


class Bernoulli(ValueLikelihood):
    def get_distribution(self, output: Tensor, positions: slice = ALL_POSITIONS) -> distributions.Distribution:
        return distributions.Bernoulli(logits=output, validate_args=False)

    def get_location(self, output: Tensor) -> Tensor:
        return output.sigmoid()

    def compute_quantile(self, values: distributions.Distribution, u: Tensor) -> Tensor:
        return (u > 1 - values.mean).to(values.mean)

    def forward(self, output: Tensor, x: Tensor) -> Tensor:
        return _BernoulliLogProb.apply(output, x)

    def initialize_bias(self, bias: Tensor, mean: Tensor) -> None:
        bias.copy_(mean.logit(eps=1e-3))


class Gaussian(ValueLikelihood):
    """A learned scale for each value. The decoder works in units of the data's own spread."""

    MIN_STD = 1e-3  # in those units; without a floor, a constant feature has an unbounded density
    shift: Tensor  # 0 and 1, except in format 1, which had no schema to standardize the data
    scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.log_std = nn.Parameter(torch.full((size,), -1.0))
        self.register_buffer("shift", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    def _mean_std(self, output: Tensor, positions: slice = ALL_POSITIONS) -> tuple[Tensor, Tensor]:
        shift, scale, log_std = self.shift[positions], self.scale[positions], self.log_std[positions]
        return shift + scale * output, scale * (log_std.exp() + self.MIN_STD)

    def get_distribution(self, output: Tensor, positions: slice = ALL_POSITIONS) -> distributions.Distribution:
        return distributions.Normal(*self._mean_std(output, positions), validate_args=False)

    def get_location(self, output: Tensor) -> Tensor:
        return self._mean_std(output)[0]

    def forward(self, output: Tensor, x: Tensor) -> Tensor:
        mean, std = self._mean_std(output)
        return log_normal(x, mean, std.log()).sum(-1)


class _LogisticLogMass(torch.autograd.Function):
    """The log-mass of the level x in {0, 1/255, ..., 1}. The two end levels take the tails.

    With the bin's edges at b < a, in units of the scale, sigmoid(a) - sigmoid(b) is
    sigmoid(a) * sigmoid(-b) * (1 - exp(b - a)), in which nothing cancels and one logarithm serves all three factors.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, loc: Tensor, log_scale: Tensor) -> Tensor:
        ctx.save_for_backward(x, loc, log_scale)
        a, b, width = _bin(x, loc, log_scale)
        return (_one_minus_exp(width) * a.abs().sigmoid() * b.abs().sigmoid()).log() - (-a).relu() - b.relu()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:  # type: ignore[override]
        x, loc, log_scale = ctx.saved_tensors
        a, b, width = _bin(x, loc, log_scale)
        above, below, inside = (-a).sigmoid(), b.sigmoid(), _one_minus_exp(width)
        grad_loc = grad * (below - above) * (-log_scale).exp()
        grad_log_scale = grad * (b * below - a * above - width * (1 - inside) / inside)
        return -grad_loc if ctx.needs_input_grad[0] else None, grad_loc, grad_log_scale


def _bin(x: Tensor, loc: Tensor, log_scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The upper edge, lower edge and width of x's bin, in units of the scale."""
    level, inverse_scale = (255 * x).round(), (-log_scale).exp()
    first, last, far = (1 - level).relu(), (level - 254).relu(), 1e4  # so far out that every term is at its limit
    a = (x + 0.5 / 255 - loc) * (inverse_scale * (1 - last)) + far * last
    b = (x - 0.5 / 255 - loc) * (inverse_scale * (1 - first)) - far * first
    return a, b, inverse_scale / 255 + far * (first + last)


def _one_minus_exp(width: Tensor) -> Tensor:
    """1 - exp(-width). Compiled expm1 is slow, so a series takes over where the difference would cancel."""
    series = width * (1 - width / 2 * (1 - width / 3 * (1 - width / 4)))
    return torch.where(width < 0.05, series, 1 - (-width).exp())


class DiscretizedLogistic(distributions.Distribution):
    arg_constraints: ClassVar[dict] = {}  # type: ignore[misc]

    def __init__(self, loc: Tensor, log_scale: Tensor) -> None:
        self.loc, self.log_scale = loc, log_scale
        super().__init__(loc.shape, validate_args=False)

    @property
    def mean(self) -> Tensor:
        """That of the logistic clipped to [0, 1], which is within half a level of the discrete mean."""
        scale = self.log_scale.exp()
        return (scale * (F.softplus(self.loc / scale) - F.softplus((self.loc - 1) / scale))).clamp(0, 1)

    def log_prob(self, value: Tensor) -> Tensor:
        return _LogisticLogMass.apply(value, self.loc, self.log_scale)

    def icdf(self, value: Tensor) -> Tensor:
        return ((self.loc + self.log_scale.exp() * value.logit()).detach().clamp(0, 1) * 255).round() / 255

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.icdf(torch.rand(self._extended_shape(sample_shape), device=self.loc.device))


class Logistic(ValueLikelihood):
    """256 levels per value, for 8-bit grey or colour pixels."""

    channels, output_per_unit = 2, 4.0
    shift: Tensor

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.register_buffer("shift", torch.full((size,), 0.5))

    def _loc_log_scale(self, output: Tensor, positions: slice = ALL_POSITIONS) -> tuple[Tensor, Tensor]:
        loc, log_scale = output.to(self.shift.dtype).chunk(2, -1)
        # A fresh decoder starts near the data, and the log-scale stays between -8 and 4.
        return self.shift[positions] + loc / self.output_per_unit, 6 * (log_scale / 6).tanh() - 2

    def get_distribution(self, output: Tensor, positions: slice = ALL_POSITIONS) -> distributions.Distribution:
        return DiscretizedLogistic(*self._loc_log_scale(output, positions))

    def get_location(self, output: Tensor) -> Tensor:
        return self._loc_log_scale(output)[0]

    def forward(self, output: Tensor, x: Tensor) -> Tensor:
        return _LogisticLogMass.apply(x, *self._loc_log_scale(output)).sum(-1)

    def fit(self, mean: Tensor) -> None:
        self.shift.copy_(mean)


LIKELIHOODS: dict[str, type[ValueLikelihood]] = {"bernoulli": Bernoulli, "gaussian": Gaussian, "logistic": Logistic}
