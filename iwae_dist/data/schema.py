"""How stored values become model inputs, and back. It is inferred once, from the training set, and then stored."""

import math
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from iwae_dist.data.columns import Column, decode_values, infer_columns
from iwae_dist.data.source import Source, ValueSummary, get_table
from iwae_dist.errors import UserError

# grey is a Bernoulli model of pixels that are not binarized, whose score is no likelihood.
Kind = Literal["bits", "grey", "levels", "reals", "table"]
LIKELIHOODS_BY_KIND = {
    "bits": "bernoulli",
    "grey": "bernoulli",
    "levels": "logistic",
    "reals": "gaussian",
    "table": "mixed",
}
KINDS_BY_LIKELIHOOD: dict[str, Kind] = {"bernoulli": "bits", "logistic": "levels", "gaussian": "reals"}
NO_LIKELIHOOD = "a Bernoulli score of grey pixels is no likelihood, and compares with no published result"
OUTLIER_LIMIT = 20.0  # in scales from the location: where the encoder's input and the training values are clipped
MIN_IMAGE_SIDE = 8  # for a flat example to count as a square image


def is_image(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3)


@dataclass(frozen=True, eq=False)
class Schema:
    kind: Kind
    shape: tuple[int, ...]  # the model's: (C, H, W) for images
    binarize: str = "none"
    channels_last: bool = False  # whether the training array, and so flat examples and outputs, are (H, W, C)
    divisor: int = 1  # 255 where the training values were bytes and the model works in [0, 1]
    location: Tensor | None = None  # (D,) float64 each, for reals
    scale: Tensor | None = None
    columns: tuple[Column, ...] = ()  # of a table, with those that pass through
    is_named: bool = False  # whether that table had a header, so that later ones are matched by name
    is_array: bool = False  # whether it was an array

    @cached_property
    def modelled_columns(self) -> tuple[Column, ...]:
        return tuple(column for column in self.columns if column.kind != "ignore")

    @cached_property
    def is_numeric(self) -> Tensor:
        """(D,), or one value for all: false for a column that holds indices of categories."""
        return torch.tensor([not column.categories for column in self.modelled_columns] or True)

    @property
    def likelihood(self) -> str:
        return LIKELIHOODS_BY_KIND[self.kind]

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self.shape[1:], self.shape[0]) if self.channels_last else self.shape

    def describe(self) -> str:
        return f"shape {self.shape}, {self.likelihood}, binarize {self.binarize}"

    def to_dict(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in ("kind", "shape", "binarize", "channels_last", "divisor")}
        table = {"columns": list(map(asdict, self.columns)), "is_named": self.is_named, "is_array": self.is_array}
        return settings | table if self.columns else settings

    def with_binarize(self, binarize: str) -> "Schema":
        """This schema under the user's `data.binarize`."""
        if binarize in ("auto", self.binarize):
            return self
        if self.likelihood != "bernoulli":
            raise UserError(f"data.binarize {binarize} is for the bernoulli likelihood only, not {self.likelihood}")
        return replace(self, binarize=binarize, kind="grey" if binarize == "none" else "bits")

    def get_layout(self, stored_shape: tuple[int, ...], name: str) -> Tensor:
        """(D,): for each of the model's values, its index in a flattened stored example."""
        shape, index = self.shape, torch.arange(math.prod(stored_shape)).view(stored_shape)
        if self.channels_last and stored_shape in (self.output_shape, (math.prod(shape),)):
            return index.view(self.output_shape).movedim(-1, 0).flatten()
        is_reshape = 1 in (len(shape), index.ndim) or index.squeeze().shape == tuple(n for n in shape if n > 1)
        if index.numel() == math.prod(shape) and is_reshape:
            return index.flatten()
        if is_image(shape):  # grey is repeated for a colour model, and colour must be grey for a grey one
            for image in (index, index.movedim(-1, 0), index[None]):
                if is_image(image.shape) and image.shape[1:] == shape[1:]:
                    return image[: shape[0]].expand(shape).flatten()
        raise UserError(f"{name} has examples of shape {stored_shape}, but the model takes {shape}")

    def get_divisor(self, summary: ValueSummary, name: str) -> int:
        """Check stored values against the likelihood's support, and find what they are divided by."""
        if self.kind == "reals":  # only format 1 trained a Gaussian on bytes divided by 255
            return self.divisor if summary.is_bytes and not summary.is_unit else 1
        if not (summary.is_unit or summary.is_bytes):
            raise UserError(
                f"{name} holds values from {summary.low:.8g} to {summary.high:.8g}, but the {self.likelihood} "
                "likelihood takes values in [0, 1] or integers in 0-255"
            )
        if self.kind == "levels" and summary.is_unit and summary.is_integer:
            return self.divisor  # zeros and ones fit either scale
        return 1 if summary.is_unit else 255

    def check_support(self, summary: ValueSummary, name: str) -> None:
        """Refuse values that would have no likelihood once they are binarized as the schema says."""
        if self.kind == "levels" and not summary.has_levels:
            raise UserError(f"{name} holds values between the 256 levels that the logistic likelihood takes")
        if self.kind == "bits" and self.binarize == "none" and not summary.is_bits:
            raise UserError(
                f"{name} holds grey values, and {NO_LIKELIHOOD}; binarize them, as --data.binarize or "
                "torch.bernoulli(x) does"
            )

    def standardize(self, values: Tensor) -> Tensor:
        """(..., D) in the data's units -> model inputs, still in float64, so that the subtraction loses nothing."""
        if self.location is not None and self.scale is not None:
            values = (values - self.location.to(values.device)) / self.scale.to(values.device)
        return values

    def unstandardize(self, x: Tensor) -> Tensor:
        """The inverse of `standardize`, in float64 where float32 would not resolve a column's scale."""
        if self.location is None or self.scale is None:
            return x
        values = self.location.to(x.device) + self.scale.to(x.device) * x
        if self.columns:
            pairs = zip(values.detach().cpu().unbind(-1), self.modelled_columns, strict=True)
            return torch.from_numpy(np.stack([decode_values(part.numpy(), column) for part, column in pairs], -1)).to(
                x.device
            )
        fits_float32 = (self.location.abs() < 1e3 * self.scale) & (self.scale.log10().abs() < 20)
        return values.to(x.dtype) if fits_float32.all() else values

    def encode_numbers(self, values: Tensor) -> Tensor:
        """A table's outputs (..., D), as `unstandardize` gives them, with each listed number replaced by its index."""
        parts = list(values.double().unbind(-1))
        for index, column in enumerate(self.modelled_columns):
            if column.categories and not column.is_text:
                matches = parts[index][..., None] == parts[index].new_tensor(column.categories)
                parts[index] = matches.double().argmax(-1).double().where(matches.any(-1), torch.nan)
        return torch.stack(parts, -1)

    def to_output(self, x: Tensor) -> Tensor:
        """Model inputs (..., D) -> (..., *output_shape), in the data's units and with pixels in [0, 1]."""
        examples = self.unstandardize(x).unflatten(-1, self.shape)
        return examples.movedim(-3, -1).contiguous() if self.channels_last else examples

    def to_layout(self, values: Tensor, stored_shape: tuple[int, ...]) -> Tensor:
        """(n, D) -> (n, *stored_shape): the inverse of `get_layout`. Grey examples of a colour model gain channels."""
        if math.prod(stored_shape) < values.shape[1]:
            stored_shape = self.output_shape
        if math.prod(stored_shape) > values.shape[1]:  # grey, stored as RGB
            return replace(self, shape=(3, *self.shape[1:])).to_layout(values.repeat(1, 3), stored_shape)
        return values[:, self.get_layout(stored_shape, "x").argsort()].view(-1, *stored_shape)

    def is_one_mask(self, shape: tuple[int, ...]) -> bool:
        """Whether a mask of `shape` serves every example, as opposed to having a row for each."""
        return (math.prod(shape) == math.prod(self.shape) and shape[:1] != (1,)) or shape in (
            self.shape,
            self.shape[1:] if is_image(self.shape) else None,
        )

    def fit_scale(self, values: Tensor) -> "Schema":
        """With each column's robust location and scale, from training values (n, D) in float64."""
        if self.columns:
            pairs = [
                _fit_column(part[~part.isnan()], column)
                for part, column in zip(values.T, self.modelled_columns, strict=True)
            ]
            location, scale = torch.tensor(pairs, dtype=torch.float64).T
            return replace(self, location=location, scale=scale)
        ordered, tail = values.sort(0).values, math.ceil(0.01 * (len(values) - 1)) if len(values) > 4 else 0
        low, high = ordered[tail], ordered[-1 - tail]
        # Outliers are clipped to far beyond the bulk. A column whose bulk is one value has only its outliers to model.
        clipped = values.clamp(2 * low - high, 2 * high - low).where(high > low, values) - low
        spread = clipped.abs().amax(0).clamp(min=1e-300)  # keeps the squares within float64
        scale = spread * (clipped / spread).std(0, correction=0)
        if is_image(self.shape):  # pixels share a unit, and a border's own spread is nearly zero
            scale = scale.square().mean().sqrt().expand_as(scale)
        return replace(self, location=low + clipped.mean(0), scale=scale.where(scale > 0, 1))


def _fit_column(observed: Tensor, column: Column) -> tuple[float, float]:
    """A table column's location and scale. An index, a zero and an integer must each stay exact in float32."""
    values = observed[observed > 0] if column.kind == "nonnegative" else observed
    if column.categories or not len(values):
        return 0.0, 1.0
    fitted = Schema("reals", (1,)).fit_scale(values[:, None])
    assert fitted.location is not None and fitted.scale is not None
    location, scale = fitted.location.item(), fitted.scale.item()
    if column.kind == "nonnegative":
        return 0.0, math.hypot(location, scale)
    return round(location) if column.decimals == 0 else location, scale


def is_tabular(source: Source) -> bool:
    """Whether the mixed likelihood is the default for it."""
    has_floats = source.array.ndim == 2 and source.array.dtype.kind == "f"
    return bool(source.table) or (has_floats and source.summary.nan_row is not None)


def infer_table_schema(source: Source, overrides: str | None, has_header: str | bool) -> Schema:
    table = get_table(source)
    if has_header != "auto":
        if not table.text:
            raise UserError(f"data.header has no effect here: {source.name} is not a text table")
        table = table.with_header(bool(has_header))
    columns = infer_columns(table, overrides, source.name)
    shape = (sum(column.kind != "ignore" for column in columns),)
    return Schema("table", shape, columns=columns, is_named=table.has_header, is_array=table.is_array)


def infer_schema(source: Source, likelihood: str, binarize: str, shape: tuple[int, ...] | None) -> Schema:
    """From the training examples, and the settings that are not `auto` or None. `fit_scale` completes it."""
    summary = source.summary
    if likelihood == "auto" and (source.is_builtin or binarize not in ("auto", "none")):
        likelihood = "bernoulli"
    is_pixels = summary.has_levels or likelihood in ("bernoulli", "logistic")
    if shape and math.prod(shape) != math.prod(source.shape):
        raise UserError(f"data.shape {shape} does not fit {source.name}, whose examples have shape {source.shape}")
    shape, channels_last = _infer_shape(source, shape or source.shape, is_pixels and not shape)
    if likelihood == "auto":
        kind: Kind = "bits" if summary.is_bits else "levels" if summary.has_levels and is_image(shape) else "reals"
    else:
        kind = KINDS_BY_LIKELIHOOD[likelihood]
    divisor = 255 if kind != "reals" and not summary.is_unit else 1
    schema = Schema(
        kind, shape, "dynamic" if kind == "bits" and not summary.is_bits else "none", channels_last, divisor
    )
    return schema.with_binarize(binarize)


def _infer_shape(source: Source, shape: tuple[int, ...], could_be_flat_image: bool) -> tuple[tuple[int, ...], bool]:
    """The model's shape, and whether the stored examples are channels-last."""
    if len(shape) == 1 and could_be_flat_image:
        for channel_count in (1, 3):
            side = math.isqrt(shape[0] // channel_count)
            if side >= MIN_IMAGE_SIDE and channel_count * side * side == shape[0]:
                return (channel_count, side, side), False
    if len(shape) == 2:
        return (1, *shape), False
    channels_last = len(shape) == 3 and shape[0] not in (1, 3) and shape[2] in (1, 3)
    shape = (shape[2], *shape[:2]) if channels_last else shape
    if is_image(shape) and shape[0] == 3 and len(source.shape) == 3:
        channels_last = source.shape != shape
        colour_rows = find_colour_rows(source, channels_last)
        if not colour_rows:
            return (1, *shape[1:]), False
        if len(colour_rows) <= len(source) / 10:
            source.notes.append(
                f"the model has 3 channels because {len(colour_rows)} of {len(source)} images are not grey, "
                f"such as {source.describe_row(colour_rows[0])}"
            )
    return shape, channels_last and shape[0] > 1


def has_colour(values: Tensor, channels_last: bool) -> Tensor:
    """Flat three-channel images (n, 3 H W) -> (n,): whether the channels differ."""
    channels = (
        values.nan_to_num().unflatten(1, (-1, 3)).mT if channels_last else values.nan_to_num().unflatten(1, (3, -1))
    )
    return (channels != channels[:, :1]).flatten(1).any(1)


def find_colour_rows(source: Source, channels_last: bool) -> list[int]:
    return torch.cat([has_colour(chunk, channels_last) for chunk in source.iterate_chunks()]).nonzero()[:, 0].tolist()
