"""p(x | z) as users see it: over flat examples, in the data's own units and layout."""

from typing import Any, ClassVar

from torch import Tensor
from torch.distributions import Distribution

from iwae_dist.data.schema import Schema


class DataDistribution(Distribution):
    arg_constraints: ClassVar[dict] = {}  # type: ignore[misc]

    def __init__(self, base: Distribution, schema: Schema, like: Tensor) -> None:
        """`base` is over model inputs, with batch shape (..., D), and with the dtype and device of `like`."""
        self.base, self.schema, self.like = base, schema, like
        self.layout = schema.get_layout(tuple(base.batch_shape[-1:]), "x")
        super().__init__(base.batch_shape[:-1], base.batch_shape[-1:], validate_args=False)

    @property
    def has_rsample(self) -> bool:  # type: ignore[override]
        return self.base.has_rsample

    @property
    def mean(self) -> Tensor:
        return self._to_flat_output(self.base.mean)

    @property
    def variance(self) -> Tensor:
        variance = self.base.variance
        if self.schema.scale is not None:
            variance = variance * self.schema.scale.to(variance).square()
        return variance[..., self.layout.argsort()]

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._to_flat_output(self.base.sample(sample_shape))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self._to_flat_output(self.base.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        if self.schema.columns:
            value = self.schema.encode_numbers(value)
        log_p = self.base.log_prob(self.schema.standardize(value[..., self.layout]).to(self.like)).sum(-1)
        if self.schema.scale is None or self.schema.columns:  # a table's likelihood is in the data's units already
            return log_p
        return log_p - self.schema.scale.log().sum().item()

    def _to_flat_output(self, x: Tensor) -> Tensor:
        return self.schema.to_output(x).flatten(-len(self.schema.shape))
