"""Train your own convolutional encoder and decoder. Arguments such as train.epochs=1 go to the run."""

import sys

from torch import nn

import iwae_dist

LATENT_SIZE = 16


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 16, 4, stride=2, padding=1), nn.BatchNorm2d(16), nn.SiLU()),
            *(nn.Conv2d(16, 32, 4, stride=2, padding=1), nn.SiLU()),
            *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(32 * 7 * 7, 2 * LATENT_SIZE)),
        )

    def forward(self, x):
        mean, log_variance = self.layers(x).chunk(2, -1)
        return mean, log_variance


def build():
    """Also works on the command line, from this directory: --model.factory convolutional_model:build."""
    decoder = nn.Sequential(
        *(nn.Linear(LATENT_SIZE, 32 * 7 * 7), nn.SiLU(), nn.Unflatten(1, (32, 7, 7))),
        *(nn.ConvTranspose2d(32, 16, 4, stride=2, padding=1), nn.SiLU()),
        nn.ConvTranspose2d(16, 1, 4, stride=2, padding=1),  # logits
    )
    return iwae_dist.build_model(Encoder(), decoder, input_shape=(1, 28, 28))


if __name__ == "__main__":
    options = {"out": "runs/convolutional", "train.epochs": 10} | dict(argument.split("=") for argument in sys.argv[1:])
    iwae_dist.train("quickstart", options, model=build())
    model = iwae_dist.load(options["out"], model=build())
    print("log-likelihood of three of its own samples:", model.log_likelihood(model.sample(3), k=500).tolist())
