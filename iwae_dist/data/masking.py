"""Random masking of a nearly complete table: an encoder trained without missing values cannot impute new rows."""

import numpy as np
import torch
from torch import Tensor

from iwae_dist import rng
from iwae_dist.data.examples import Examples

MAX_MISSING_FRACTION, MAX_MASK_RATE = 0.1, 0.7


def is_nearly_complete_table(examples: Examples) -> bool:
    return bool(
        examples.schema.columns and np.isnan(examples.source.array)[examples.rows].mean() < MAX_MISSING_FRACTION
    )


def mask_random_cells(x: Tensor, key: Tensor) -> Tensor:
    """(B, D), with NaN at random in a quarter of the rows. That does not depend on the values, so it adds no bias."""
    u = rng.sample_uniform(key, x.shape[1] + 1)
    return x.masked_fill(u[:, 1:] < MAX_MASK_RATE * (4 * u[:, :1] - 3), torch.nan)
