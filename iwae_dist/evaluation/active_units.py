"""How many latent units carry information about the data.

For Burda et al., a unit is active if the variance of its posterior mean over the data is above 0.01. A learned prior
leaves the latents' scale free, and a full covariance their rotation. With either, this counts the directions in which
the mean has more than 0.01 of the latents' total variance, which is the same for a model that has neither freedom.
"""

import torch
from torch import Tensor

from iwae_dist.model.iwae import IWAE
from iwae_dist.model.priors import NormalPrior

ACTIVE_VARIANCE = 0.01
MAX_BLOCK_SIZE = 512  # a wider layer is counted in blocks, to bound the covariance matrices


class ActiveUnitCounter:
    def __init__(self, model: IWAE) -> None:
        self.counts_directions = model.has_full_covariance or not isinstance(model.prior, NormalPrior)
        self.blocks = [
            (layer, min(MAX_BLOCK_SIZE, size - start))
            for layer, size in enumerate(model.latent_sizes)
            for start in range(0, size, MAX_BLOCK_SIZE)
        ]
        zeros = model.data_mean.double().new_zeros
        self.sums, self.products = ([zeros(2, *[size] * rank) for _, size in self.blocks] for rank in (1, 2))
        self.row_count, self.layer_count = 0, len(model.latent_sizes)

    def add(self, latents: Tensor) -> None:
        """(2, n, all latents): each example's proposal mean, and one sample's deviation from it."""
        self.row_count += latents.shape[1]
        parts = latents.split([size for _, size in self.blocks], -1)
        for sums, products, part in zip(self.sums, self.products, parts, strict=True):
            sums += part.sum(1)
            products += part.mT @ part

    def count_by_layer(self) -> list[int]:
        counts = [0] * self.layer_count
        for (layer, _), sums, products in zip(self.blocks, self.sums, self.products, strict=True):
            mean, (between, within) = sums[0].cpu() / self.row_count, products.cpu() / self.row_count
            between = between - mean.outer(mean)
            if self.counts_directions:  # by Sylvester's law of inertia, which needs no inverse
                scale = (between + within).diagonal().rsqrt()
                excess = (between - ACTIVE_VARIANCE * (between + within)) * scale.outer(scale)
                counts[layer] += int((torch.linalg.eigvalsh(excess.nan_to_num(0, 0, 0)) > 1e-9).sum())
            else:
                counts[layer] += int((between.diagonal() > ACTIVE_VARIANCE).sum())
        return counts
