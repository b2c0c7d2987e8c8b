"""The deterministic networks between stochastic layers. Each maps (..., inputs) to (..., outputs)."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from iwae_dist.config import ModelConfig

GPU_ALIGNMENT = 8  # values in a row that 16-bit matrix kernels need, as 50 latents are not


class _ReLU(torch.autograd.Function):
    """For torch's own, compiled CPU code keeps a boolean mask, and writing it costs a sixth of the step."""

    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        ctx.save_for_backward(output := input.relu())
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad * ctx.saved_tensors[0].ceil().clamp(max=1)


class ReLU(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return _ReLU.apply(input)


ACTIVATIONS = {"tanh": nn.Tanh, "relu": ReLU, "silu": nn.SiLU, "gelu": nn.GELU}


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cpu and not torch.is_grad_enabled() and (padding := -self.in_features % GPU_ALIGNMENT):
            input, weight = (nn.functional.pad(tensor, (0, padding)) for tensor in (input, self.weight))
            return nn.functional.linear(input, weight, self.bias)
        if input.is_cuda or not torch.compiler.is_compiling():
            return super().forward(input)
        # On the CPU, addmm first fills the output with the bias. Apart, the addition fuses with what follows.
        product = nn.functional.linear(input, self.weight)
        return product + self.bias.to(product.dtype)


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def build_dense(
    config: ModelConfig, inputs: int, width: int, depth: int, outputs: int, has_final_norm: bool = True
) -> nn.Sequential:
    activation = ACTIVATIONS[config.activation]
    if config.network == "mlp":
        sizes = [inputs] + [width] * depth
        hidden = [layer for pair in pairwise(sizes) for layer in (Linear(*pair), activation())]
        return nn.Sequential(*hidden, Linear(sizes[-1], outputs))
    stem = Linear(inputs, width)
    blocks = [
        Residual(nn.LayerNorm(width), Linear(width, width), activation(), Linear(width, width)) for _ in range(depth)
    ]
    return nn.Sequential(
        stem, *blocks, nn.LayerNorm(width) if has_final_norm else nn.Identity(), Linear(width, outputs)
    )


def call_frozen(module: nn.Module, *inputs: Tensor) -> Tensor:
    """`module(*inputs)`, with gradients to the inputs and none to the parameters."""
    return functional_call(module, {name: weight.detach() for name, weight in module.named_parameters()}, inputs)


@contextmanager
def use_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Put `model` in train or eval mode, and then each submodule back in its own."""
    previous = {module: module.training for module in model.modules()}
    model.train(training)
    try:
        yield
    finally:
        for module, was_training in previous.items():
            module.training = was_training
