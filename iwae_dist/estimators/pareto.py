"""Pareto k-hat: how heavy the importance weights' tail is (Vehtari et al., arXiv:1507.02646)."""

import math

import torch
from torch import Tensor

MIN_SAMPLES = 25  # a tail of five
LOOSE_PARETO_K = 0.7  # above it, the estimate converges too slowly to trust


def estimate_pareto_k(log_w: Tensor) -> Tensor:
    """(n, k) -> (n,): the shape of a generalized Pareto fit to the largest weights, by Zhang and Stephens 2009."""
    size = int(min(log_w.shape[1] / 5, 3 * math.sqrt(log_w.shape[1])))
    top = log_w.topk(size + 1).values.double()
    weights = (top - top[:, :1]).clamp(min=-600).exp()
    excess = (weights[:, :-1] - weights[:, -1:]).flip(1) + 1e-280  # ascending
    grid_size = 30 + math.isqrt(size)
    offsets = 1 - (grid_size / (torch.arange(grid_size, device=log_w.device) + 0.5)).sqrt()
    theta = 1 / excess[:, -1:] + offsets / (3 * excess[:, int(size / 4 + 0.5) - 1, None])  # (n, grid_size)
    shapes = torch.stack([(-column[:, None] * excess).log1p().mean(1) for column in theta.unbind(1)], 1)
    posterior = (size * ((-theta / shapes).log() - shapes - 1)).nan_to_num(-math.inf).softmax(1)
    shape = (-(posterior * theta).sum(1, keepdim=True) * excess).log1p().mean(1)
    shape = (size * shape + 5) / (size + 10)  # the paper's weak prior at 0.5
    return shape.where(top[:, 0] - top[:, -1] > 1e-3, 0)  # weights that are equal up to rounding have no tail
