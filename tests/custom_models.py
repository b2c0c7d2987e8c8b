"""A user's own modules, with everything that makes them awkward. `build` serves as a model.factory."""

import torch
from torch import nn

import iwae_dist


class Encoder(nn.Module):
    def __init__(self, is_stochastic=False):
        super().__init__()
        extras = [nn.BatchNorm1d(16), nn.Dropout(0.2)] if is_stochastic else []
        self.trunk = nn.Sequential(nn.Flatten(), nn.Linear(784, 16), *extras, nn.Tanh(), nn.Linear(16, 16), nn.Tanh())
        self.head, self.unused = nn.Linear(16, 8), nn.Parameter(torch.ones(3))

    def forward(self, x):
        assert x.shape[1:] == (1, 28, 28)
        return self.head(self.trunk(x)).chunk(2, 1)


def build(is_stochastic=False, **arguments):
    torch.manual_seed(0)
    encoder = Encoder(is_stochastic)
    decoder = nn.Sequential(
        nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 784), nn.Unflatten(1, (1, 28, 28))
    )
    decoder[2].weight = encoder.trunk[-2].weight
    decoder[0].bias.requires_grad_(False)
    return iwae_dist.build_model(encoder, decoder, input_shape=(1, 28, 28), **arguments)


def build_stochastic():
    return build(is_stochastic=True)
