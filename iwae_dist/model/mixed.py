"""Tables: a likelihood for each column's kind, over the observed cells alone. NaN in x is a missing cell.

A numeric column is logistic. For integers it is discretized, and with exact zeros it is a zero or else truncated to
positive values. A column with categories is a softmax over them, and x holds the index.
"""

from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, distributions, nn

from iwae_dist.data.schema import OUTLIER_LIMIT, Schema
from iwae_dist.model.likelihoods import Likelihood
from iwae_dist.runtime.precision import autocast

MIN_SCALE = 0.05  # in a column's own scale; without a floor, repeated values have an unbounded density
MAX_LOGIT = 30.0  # so that exponentials need no shift


class TableLayout(nn.Module):
    """Where each column's parameters lie. All of it follows from the schema, so none of it is stored."""

    numeric_index: Tensor  # (numeric columns,): their positions in x
    listed_index: Tensor  # (listed columns,)
    order: Tensor  # (D,): from the numeric columns followed by the listed ones, to their order in x
    scale: Tensor  # (numeric columns,): 1 / scale is the width of an integer's bin
    is_integer: Tensor
    has_zeros: Tensor
    offsets: Tensor  # (listed columns,): of each one's first category
    owner: Tensor  # (categories,): the listed column of each
    membership: Tensor  # (categories, listed columns)

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        assert schema.scale is not None
        self.columns = columns = schema.modelled_columns
        numeric = [index for index, column in enumerate(columns) if not column.categories]
        listed = [index for index, column in enumerate(columns) if column.categories]
        sizes = [len(columns[index].categories) for index in listed]
        owner = [position for position, size in enumerate(sizes) for _ in range(size)]
        self.numeric_count, self.category_sizes = len(numeric), sizes
        self.any_integer = any(columns[index].decimals == 0 for index in numeric)
        self.any_zeros = any(columns[index].kind == "nonnegative" for index in numeric)
        buffers = {
            "numeric_index": torch.tensor(numeric, dtype=torch.long),
            "listed_index": torch.tensor(listed, dtype=torch.long),
            "order": torch.tensor([(numeric + listed).index(index) for index in range(len(columns))]),
            "scale": torch.tensor(schema.scale[numeric].tolist()),
            "is_integer": torch.tensor([columns[index].decimals == 0 for index in numeric], dtype=torch.bool),
            "has_zeros": torch.tensor([columns[index].kind == "nonnegative" for index in numeric], dtype=torch.bool),
            "offsets": torch.tensor([sum(sizes[:position]) for position in range(len(sizes))], dtype=torch.long),
            "owner": torch.tensor(owner, dtype=torch.long),
            "membership": (torch.tensor(owner)[:, None] == torch.arange(len(sizes))).float(),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)


class TableFeatures(nn.Module):
    """x (..., D) -> the encoder's input: the values, with 0 where missing, and indicators of what is observed."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.layout = layout = TableLayout(schema)
        self.size = (3 if layout.any_zeros else 2) * layout.numeric_count + sum(layout.category_sizes)

    def forward(self, x: Tensor) -> Tensor:
        layout = self.layout
        numbers = x[..., layout.numeric_index]
        indicators = [numbers == numbers, *([numbers == 0] if layout.any_zeros else [])]  # NaN equals nothing
        indicators.append(
            x[..., layout.listed_index[layout.owner]]
            == torch.arange(len(layout.owner), device=x.device) - layout.offsets[layout.owner]
        )
        return torch.cat(
            [numbers.nan_to_num(0).clamp(-OUTLIER_LIMIT, OUTLIER_LIMIT), torch.cat(indicators, -1).to(x.dtype)], -1
        )


class Parameters(NamedTuple):
    loc: Tensor  # (..., numeric columns)
    scale: Tensor
    zero_logit: Tensor
    log_probabilities: Tensor  # (..., categories), normalized within each column


class MixedDistribution(distributions.Distribution):
    arg_constraints: ClassVar[dict] = {}  # type: ignore[misc]

    def __init__(self, parameters: Parameters, likelihood: "Mixed") -> None:
        self.parameters, self.likelihood, self.layout = parameters, likelihood, likelihood.layout
        super().__init__(torch.Size([*parameters.loc.shape[:-1], len(self.layout.columns)]), validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        return torch.cat(self.likelihood.compute_log_probs(self.parameters, value), -1)[..., self.layout.order]

    @property
    def statistics(self) -> Tensor:
        """The numeric columns' means, then the categories' probabilities: what an imputation averages."""
        loc, scale, zero_logit, log_probabilities = self.parameters
        if self.layout.any_zeros:
            lower = self.likelihood.get_half_bin()
            above = ((loc - lower) / scale).clamp(min=-30)
            loc = ((-zero_logit).sigmoid() * (lower + scale * F.softplus(above) / above.sigmoid())).where(
                self.layout.has_zeros, loc
            )
        return torch.cat([loc, log_probabilities.exp()], -1)

    @property
    def mean(self) -> Tensor:
        """Rounded to a valid value; for a category, the most probable one."""
        return self.likelihood.decide(self.statistics)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        layout = self.layout
        loc, scale, zero_logit, log_probabilities = (
            tensor.detach().expand(*sample_shape, *tensor.shape) for tensor in self.parameters
        )
        lower, u = self.likelihood.get_half_bin(), torch.rand_like(loc).clamp(min=1e-7)
        # The upper tail's probability, so that a truncated distribution keeps its precision.
        tail = u * ((loc - lower) / scale).clamp(min=-60).sigmoid().where(layout.has_zeros, 1)
        numbers = loc - scale * tail.logit()
        numbers = numbers.maximum(1.01 * lower + 1e-12).where(layout.has_zeros, numbers)
        numbers = numbers.masked_fill(layout.has_zeros & (torch.rand_like(loc) < zero_logit.sigmoid()), 0)
        noisy = log_probabilities - (-torch.rand_like(log_probabilities).clamp(min=1e-20).log()).log()  # Gumbel
        return self.likelihood.assemble(numbers, [part.argmax(-1) for part in noisy.split(layout.category_sizes, -1)])


class Mixed(Likelihood):
    """Its density is in the data's own units."""

    marginalizes_nan = True

    def __init__(self, schema: Schema) -> None:
        super().__init__(0)
        self.layout = layout = TableLayout(schema)
        self.output_sizes = [
            *[layout.numeric_count] * 2,
            layout.numeric_count * layout.any_zeros,
            sum(layout.category_sizes),
        ]
        self.output_size = sum(self.output_sizes)

    def get_half_bin(self) -> Tensor:
        return self.layout.is_integer * (0.5 / self.layout.scale)

    def split_output(self, output: Tensor) -> Parameters:
        layout = self.layout
        loc, raw_scale, zero_logit, logits = output.to(layout.scale.dtype).split(self.output_sizes, -1)
        if layout.category_sizes:
            logits = logits.clamp(-MAX_LOGIT, MAX_LOGIT)
            with autocast(output.device, "fp32"):
                logits = logits - (logits.exp() @ layout.membership).log().index_select(-1, layout.owner)
        return Parameters(loc, MIN_SCALE + F.softplus(raw_scale - 0.5), zero_logit if layout.any_zeros else loc, logits)

    def compute_log_probs(self, parameters: Parameters, x: Tensor) -> tuple[Tensor, Tensor]:
        """For the numeric columns, and for the listed ones. A missing cell has 0."""
        (loc, scale, zero_logit, log_probabilities), layout = parameters, self.layout
        numbers, codes = x[..., layout.numeric_index], x[..., layout.listed_index]
        deviation, log_width = (numbers.nan_to_num(0) - loc) / scale, -(scale * layout.scale).log()
        # The mass of a bin (b, a) is sigmoid(a) sigmoid(-b) (1 - exp(b - a)), which tends to the density times a - b.
        half_width = self.get_half_bin() / scale if layout.any_integer else 0
        if layout.any_integer:
            log_width = (-(-1 / (scale * layout.scale)).expm1()).log().where(layout.is_integer, log_width)
        log_p = F.logsigmoid(deviation + half_width) + F.logsigmoid(half_width - deviation) + log_width
        if layout.any_zeros:
            log_positive = log_p + F.logsigmoid(-zero_logit) - F.logsigmoid(loc / scale - half_width)
            log_p = F.logsigmoid(zero_logit).where(numbers == 0, log_positive).where(layout.has_zeros, log_p)
        index = codes.nan_to_num(0).long() + layout.offsets
        shape = torch.broadcast_shapes(index.shape[:-1], log_probabilities.shape[:-1])
        log_listed = log_probabilities.expand(*shape, -1).gather(-1, index.expand(*shape, -1))
        return log_p * (numbers == numbers), log_listed * (codes == codes)  # NaN equals nothing

    def forward(self, output: Tensor, x: Tensor) -> Tensor:
        log_numeric, log_listed = self.compute_log_probs(self.split_output(output), x)
        return log_numeric.sum(-1) + log_listed.sum(-1)

    def get_distribution(self, output: Tensor) -> distributions.Distribution:
        return MixedDistribution(self.split_output(output), self)

    def predict_masked(self, output: Tensor, x: Tensor, mask: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        values = MixedDistribution(self.split_output(output), self)
        return values.log_prob(x), values.statistics

    def decide(self, statistics: Tensor) -> Tensor:
        layout, codes = self.layout, []
        numbers, *probabilities = statistics.split([layout.numeric_count, *layout.category_sizes], -1)
        for column, part in zip((column for column in layout.columns if column.categories), probabilities, strict=True):
            if column.kind == "integer":  # the listed value nearest to the mean
                values = part.new_tensor([float(value) - column.low for value in column.categories])
                part = -(values - (part * values).sum(-1, keepdim=True)).abs()
            codes.append(part.argmax(-1))
        return self.assemble(numbers, codes).where(statistics.sum(-1, keepdim=True).isfinite(), torch.nan)

    def assemble(self, numbers: Tensor, codes: list[Tensor]) -> Tensor:
        """(..., D), with integers on their grid."""
        layout = self.layout
        numbers = ((numbers * layout.scale).round() / layout.scale).where(layout.is_integer, numbers)
        return torch.cat([numbers, *(code[..., None].to(numbers) for code in codes)], -1)[..., layout.order]
