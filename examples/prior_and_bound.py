"""Train with your own prior and bound, on an array. Arguments such as train.epochs=1 go to the run."""

import math
import sys

import torch
from torch import distributions, nn

import iwae_dist


class LaplacePrior(nn.Module):
    """With a learned scale for each latent."""

    def __init__(self, latent_size):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(latent_size))

    def log_prob(self, z):
        return (-z.abs() / self.log_scale.exp() - self.log_scale - math.log(2)).sum(-1)

    def sample(self, count):
        return distributions.Laplace(0, self.log_scale.exp()).sample((count,))


class Encoder(nn.Sequential):
    def forward(self, x):
        return super().forward(x).chunk(2, -1)


def compute_leave_one_out_bound(log_w):
    """(B, k) -> (B,): the mean of the k bounds that each omit one sample."""
    k = log_w.shape[1]
    others = log_w[:, None].masked_fill(torch.eye(k, dtype=torch.bool, device=log_w.device), -math.inf)
    return others.logsumexp(-1).mean(-1) - math.log(k - 1)


torch.manual_seed(0)
x = distributions.Laplace(0, 1).sample((5000, 2)) @ torch.randn(2, 6) + 0.1 * torch.randn(5000, 6)
model = iwae_dist.build_model(
    Encoder(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 4)),
    nn.Linear(2, 6),
    input_shape=(6,),
    likelihood="gaussian",
    prior=LaplacePrior(2),
    bound=compute_leave_one_out_bound,
)
options = {"out": "runs/laplace", "optimizer.lr": 0.02, "optimizer.schedule": "linear", "train.batch_size": 100} | dict(
    argument.split("=") for argument in sys.argv[1:]
)
results = iwae_dist.train("reference", options, model=model, train_data=x[:4000], test_data=x[4000:])
baseline = -distributions.MultivariateNormal(x[:4000].mean(0), x[:4000].T.cov()).log_prob(x[4000:]).mean()
print(f"test NLL {results['test_nll']:.2f}, against {baseline:.2f} for a full-covariance Gaussian")
