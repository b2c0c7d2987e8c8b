"""The model written again with torch.distributions, sharing only its networks with the package."""

import copy

import torch
from torch import distributions as D


def to_gaussian(output, size=None):
    """An output longer than twice `size` also holds the entries below the diagonal of the Cholesky factor."""
    size = size or output.shape[-1] // 2
    mean, log_variance, entries = output.tensor_split([size, 2 * size], -1)
    factor, count = torch.eye(size).to(output).repeat(*mean.shape[:-1], 1, 1), entries.shape[-1]
    order = [*range(size - 1, count), *reversed(range(count))]
    for row, column in torch.tril_indices(size, size, -1).T.tolist() if count else ():
        factor[..., row, column] = 0.1 * entries[..., order[(row - 1) * (size - 1) + column]]
    return D.MultivariateNormal(mean, scale_tril=(log_variance / 2).exp()[..., None] * factor)


def build_prior(model):
    if not list(model.prior.parameters()):
        return D.Independent(D.Normal(torch.zeros(model.latent_sizes[-1]).double(), 1.0), 1)
    components = D.Independent(D.Normal(model.prior.mean, model.prior.log_std.exp()), 1)
    return D.MixtureSameFamily(D.Categorical(logits=model.prior.logits), components)


def log_joint(model, x, z):
    total = build_prior(model).log_prob(z[-1])
    for layer in range(1, len(z)):
        total = total + to_gaussian(model.decoders[layer](z[layer])).log_prob(z[layer - 1])
    return total + D.Bernoulli(logits=model.decoders[0](z[0])).log_prob(x[:, None]).sum(-1)


def log_weights(model, x, eps, density="live", kl_weight=1.0):
    """`density` is how log q is differentiated: "live", "frozen weights", or the biased "frozen outputs"."""
    scorers = copy.deepcopy(model.encoders).requires_grad_(False) if density == "frozen weights" else model.encoders
    below, z, log_q = x[:, None], [], 0
    for encoder, scorer, noise in zip(model.encoders, scorers, eps.split(model.latent_sizes, -1), strict=True):
        q, output = to_gaussian(encoder(below), size := noise.shape[-1]), scorer(below)
        below = q.mean + (q.scale_tril @ noise[..., None])[..., 0]
        log_q = log_q + to_gaussian(output.detach() if density == "frozen outputs" else output, size).log_prob(below)
        z.append(below)
    log_likelihood = D.Bernoulli(logits=model.decoders[0](z[0])).log_prob(x[:, None]).sum(-1)
    return log_likelihood + kl_weight * (log_joint(model, x, z) - log_likelihood - log_q)


def build_grid(points=401, limit=8.0):
    """A square of two latents (points², 2), and the area of one cell."""
    axis = torch.linspace(-limit, limit, points, dtype=torch.float64)
    return torch.cartesian_prod(axis, axis), (axis[1] - axis[0]) ** 2


def linear_gaussian_log_likelihood(weight, mean, std, x):
    return D.MultivariateNormal(mean, weight @ weight.T + torch.diag(std**2)).log_prob(x)
