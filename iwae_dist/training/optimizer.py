"""AdamW and Muon over flat buffers, as functions of tensors that a compiler can fuse and a CUDA graph can replay.

`update_mask` is 1, or 0 for a skipped step, whose gradient is zero. With 0, no weight and no state changes.
"""

import math
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from iwae_dist.config import OptimizerConfig

ADAM_BETA2 = 0.999
# The quintic of Jordan et al.'s Muon: each iteration pushes the singular values towards 1.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_ITERATIONS = 3
# The multiply-adds of padding that cost as much as one more batched product.
MAX_PADDING_MACS = {"cpu": 2e6, "cuda": 1e9}
# In elements: 16 bytes in a 16-bit dtype. GPU code compiled for a loaded model assumes that its parameters are aligned,
# and the compiler's cache can reuse that code for the views of a flat buffer.
PARAMETER_ALIGNMENT = 8


class FlatParameters(nn.Module):
    """One buffer, of which the given parameters become views: one cast, all-reduce and update then serve them all."""

    def __init__(self, parameters: dict[str, nn.Parameter]) -> None:
        super().__init__()
        parameters = dict(sorted(parameters.items(), key=lambda item: _get_sort_key(item[1].shape)))
        self.shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items()}
        self.weights = nn.Parameter(
            torch.cat([_pad_values(weight.detach().flatten()) for weight in parameters.values()])
        )
        for name, view in self.unflatten(self.weights.detach()).items():
            parameters[name].data = view

    def unflatten(self, buffer: Tensor) -> dict[str, Tensor]:
        parts = zip(self.shapes.items(), buffer.split(list(map(_get_aligned_size, self.shapes.values()))), strict=True)
        return {name: part[: math.prod(shape)].view(shape) for (name, shape), part in parts}


def _get_aligned_size(shape: tuple[int, ...]) -> int:
    return math.prod(shape) + -math.prod(shape) % PARAMETER_ALIGNMENT


def _pad_values(values: Tensor) -> Tensor:
    """Pad the last axis with zeros to a multiple of PARAMETER_ALIGNMENT."""
    return F.pad(values, (0, -values.shape[-1] % PARAMETER_ALIGNMENT))


def _get_matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:1]), math.prod(shape[1:])


def _get_sort_key(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Puts equal matrices side by side, and similar ones next to them."""
    matrix_shape = _get_matrix_shape(shape)
    return max(matrix_shape), min(matrix_shape), *matrix_shape


class AdamW:
    def __init__(self, parameters: FlatParameters, config: OptimizerConfig, weight_decay: float) -> None:
        self.parameters, self.config, self.weight_decay = parameters, config, weight_decay
        self.state = {name: torch.zeros_like(parameters.weights) for name in ("exp_avg", "exp_avg_sq")}
        self.state["step"] = parameters.weights.new_zeros((), dtype=torch.float64)

    def update(self, grad: Tensor, lr: Tensor, update_mask: Tensor) -> None:
        beta1, weights, state = self.config.beta1, self.parameters.weights, self.state
        step = state["step"].add_(update_mask).clamp(min=1)
        exp_avg = state["exp_avg"].lerp_(grad, (1 - beta1) * update_mask)
        exp_avg_sq = state["exp_avg_sq"].lerp_(grad.square(), (1 - ADAM_BETA2) * update_mask)
        # Stacked, or compiled CPU code would compute the two powers again for every weight.
        correction1, correction2 = torch.stack([1 - beta1**step, 1 - ADAM_BETA2**step]).float()
        denominator = (exp_avg_sq / correction2).sqrt_().add_(self.config.eps)
        if self.weight_decay:
            weights.mul_(1 - lr * update_mask * self.weight_decay)
        weights.addcdiv_(exp_avg * (-lr * update_mask / correction1), denominator)


def orthogonalize(matrices: Tensor, identity: Tensor) -> Tensor:
    """(n, rows, columns) with rows <= columns -> roughly the nearest matrices with orthonormal rows.

    `identity` has at least that many rows, and sets the dtype. Compiled CPU code is slow to build its own.
    """
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = (matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)).to(identity.dtype)
    constant_term = a * identity[: x.shape[1], : x.shape[1]]
    for iteration in range(NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        if not iteration:  # the Gram matrix bounds the top singular value more tightly, which saves an iteration or two
            bound = torch.linalg.matrix_norm(gram, keepdim=True) + 1e-12
            x, gram = x * bound.rsqrt(), gram / bound
        x = constant_term.add(gram, alpha=b).add_(gram @ gram, alpha=c) @ x
    return x


class Muon:
    """Orthogonalizes similar matrices in one batch. Padding with zeros changes no singular vector."""

    def __init__(self, parameters: FlatParameters, config: OptimizerConfig, dtype: torch.dtype) -> None:
        self.parameters, self.config = parameters, config
        self.state = {"momentum": torch.zeros_like(parameters.weights)}
        # The buffer as consecutive stacks of equal matrices: (count, rows, columns).
        matrix_shapes = map(_get_matrix_shape, parameters.shapes.values())
        self.stack_shapes = [(len(list(group)), *shape) for shape, group in groupby(matrix_shapes)]
        size = max(min(shape) for _, *shape in self.stack_shapes)
        self.identity = torch.eye(size, dtype=dtype, device=parameters.weights.device)
        self.batch_ranges = _group_stacks(self.stack_shapes, MAX_PADDING_MACS.get(parameters.weights.device.type, 0))

    def update(self, grad: Tensor, lr: Tensor, update_mask: Tensor) -> None:
        beta, weights = self.config.beta1, self.parameters.weights
        direction = grad.lerp(self.state["momentum"].lerp_(grad, (1 - beta) * update_mask), beta)  # Nesterov
        parts = direction.split([shape[0] * _get_aligned_size(shape[1:]) for shape in self.stack_shapes])
        stacks = [
            part.view(count, -1)[:, : rows * columns].view(count, rows, columns)
            for part, (count, rows, columns) in zip(parts, self.stack_shapes, strict=True)
        ]
        updates = [update for start, stop in self.batch_ranges for update in self._orthogonalize(stacks[start:stop])]
        weights.mul_(1 - lr * update_mask * self.config.weight_decay).addcmul_(torch.cat(updates), -lr * update_mask)

    def _orthogonalize(self, stacks: list[Tensor]) -> list[Tensor]:
        """The flat update of each stack."""
        wide = [stack.mT if stack.shape[1] > stack.shape[2] else stack for stack in stacks]
        rows, columns = (max([stack.shape[axis] for stack in wide]) for axis in (1, 2))
        batch = torch.cat([F.pad(stack, (0, columns - stack.shape[2], 0, rows - stack.shape[1])) for stack in wide])
        updates = []
        for stack, part in zip(
            stacks, orthogonalize(batch, self.identity).split([len(s) for s in stacks]), strict=True
        ):
            update = (part.mT if stack.shape[1] > stack.shape[2] else part)[:, : stack.shape[1], : stack.shape[2]]
            # This scale gives the update the size of Adam's, so that one learning rate serves both.
            updates.append(_pad_values(update.float().flatten(1)).flatten() * (0.2 * math.sqrt(max(stack.shape[1:]))))
        return updates


def _group_stacks(stack_shapes: list[tuple[int, int, int]], max_padding_macs: float) -> list[tuple[int, int]]:
    """Ranges of consecutive stacks, each of which is cheaper as one padded batch."""

    def count_macs(start: int, stop: int) -> int:
        counts, rows, columns = zip(
            *[(count, *sorted(shape)) for count, *shape in stack_shapes[start:stop]], strict=True
        )
        return sum(counts) * max(rows) ** 2 * max(columns)

    ranges = [(0, 1)]
    for index in range(1, len(stack_shapes)):
        start = ranges[-1][0]
        if count_macs(start, index + 1) - count_macs(start, index) - count_macs(index, index + 1) <= max_padding_macs:
            ranges[-1] = (start, index + 1)
        else:
            ranges.append((index, index + 1))
    return ranges


def build_optimizers(
    matrices: dict[str, nn.Parameter], others: dict[str, nn.Parameter], config: OptimizerConfig, precision: str
) -> dict[str, AdamW | Muon]:
    """An optimizer for each group that has parameters. Only the matrices decay."""
    optimizers: dict[str, AdamW | Muon] = {}
    if matrices and config.name == "muon":
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        optimizers["matrices"] = Muon(FlatParameters(matrices), config, dtype)
    elif matrices:
        optimizers["matrices"] = AdamW(FlatParameters(matrices), config, config.weight_decay)
    if others:
        optimizers["others"] = AdamW(FlatParameters(others), config, 0.0)
    return optimizers
