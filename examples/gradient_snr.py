"""Plot the signal-to-noise ratio of the encoder's gradient against k (Rainforth et al. 2018, arXiv:1802.04537).

With the IWAE estimator it falls as k grows. With DReG it rises.
"""

import torch
from matplotlib.figure import Figure
from torch import nn

import iwae_dist

KS, REPEATS = (1, 4, 16, 64, 256), 100


class Encoder(nn.Linear):
    def forward(self, x):
        return super().forward(x).chunk(2, -1)


torch.manual_seed(0)
encoder = Encoder(10, 4)
nn.init.zeros_(encoder.weight)
nn.init.constant_(encoder.bias, 0.3)  # wider than the posterior, so that the importance weights have a finite variance
model = iwae_dist.build_model(encoder, nn.Linear(2, 10), input_shape=(10,))
x = model.sample(8)


def measure_snr(objective, k):
    """The median over the weights of |mean| / standard deviation."""
    gradients = torch.stack(
        [torch.autograd.grad(model.loss(x, objective, k), encoder.weight)[0] for _ in range(REPEATS)]
    )
    return (gradients.mean(0).abs() / gradients.std(0)).nanmedian().item()


figure = Figure(figsize=(5, 3.5), layout="constrained")
axes = figure.subplots()
for objective in ("iwae", "dreg"):
    ratios = [measure_snr(objective, k) for k in KS]
    axes.loglog(KS, ratios, marker="o", label=objective)
    print(objective, *(f"{ratio:.2f}" for ratio in ratios))
axes.set(xlabel="k", ylabel="signal-to-noise ratio of the encoder's gradient")
axes.legend()
figure.savefig("gradient-snr.png")
