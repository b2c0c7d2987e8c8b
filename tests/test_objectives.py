"""Each objective's value and gradient, against direct float64 formulas."""

import oracle
import pytest
import torch
from helpers import make_model, sample_bits

from iwae_dist.config import ObjectiveConfig
from iwae_dist.estimators import objectives
from iwae_dist.estimators.log_weights import sample_log_weights
from iwae_dist.estimators.objectives import compute_bound

K, M = 4, 3


def compute_surrogate(model, x, eps, objective, kl_weight=1.0):
    return objectives.compute_surrogate(model.condition_on(x), eps, objective, torch.tensor(kl_weight))


def compute_resampled_surrogate(model, x, eps, u, objective, kl_weight=1.0):
    return objectives.compute_resampled_surrogate(model.condition_on(x), eps, u, objective, torch.tensor(kl_weight))


def iwae(log_w):
    return log_w.exp().mean(-1).log()


def miwae(log_w):
    return sum(iwae(log_w[:, group * K : (group + 1) * K]) for group in range(M)) / M


FORMULAS = {  # name: its settings, the decoder's target, and the encoder's where that differs
    "vae": ({}, lambda log_w: log_w.mean(-1), None),
    "iwae": ({}, iwae, None),
    "dreg": ({}, iwae, lambda log_w: (log_w.softmax(-1).detach() ** 2 * log_w).sum(-1)),
    "miwae": ({"m": M}, miwae, None),
    "ciwae": ({"beta": 0.3}, lambda log_w: 0.3 * log_w.mean(-1) + 0.7 * iwae(log_w), None),
    "piwae": ({"m": M}, iwae, miwae),
    "renyi": ({"alpha": 0.3}, lambda log_w: (log_w.exp() ** 0.7).mean(-1).log() / 0.7, None),
}


def compute_gradient(target, weights):
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(target.sum(), weights, retain_graph=True)])


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize(
    "shape", [{}, {"latents": (4, 2, 2), "network": "residual", "prior": "mixture", "covariance": "full"}]
)
def test_value_and_gradient(name, shape):
    settings, for_decoder, for_encoder = FORMULAS[name]
    objective = ObjectiveConfig(name, K, **settings)
    model, exact = make_model(**shape), make_model(**shape, dtype=torch.float64)
    x, eps = sample_bits(5, 12), torch.randn(5, objective.sample_count, sum(model.latent_sizes))
    weight = torch.tensor([0.5, 2.0, 1.0, 300.0, 0.0]) / 100  # as loss scaling and padding weigh the examples

    target, reported = compute_surrogate(model, x, eps, objective)
    log_w = oracle.log_weights(exact, x.double(), eps.double(), "frozen weights" if name == "dreg" else "live")
    torch.testing.assert_close(reported, for_decoder(log_w).float())
    for parts, formula in [(["encoders"], for_encoder or for_decoder), (["decoders", "prior"], for_decoder)]:
        weights, exact_weights = ([w for part in parts for w in getattr(m, part).parameters()] for m in (model, exact))
        expected = compute_gradient(weight * formula(log_w), exact_weights).float()
        torch.testing.assert_close(compute_gradient(weight * target, weights), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["iwae", "dreg"])
@pytest.mark.parametrize("latents", [(3,), (3, 2)])
def test_resampling_keeps_the_mean_gradient(name, latents):
    model, points = make_model(latents=latents, dtype=torch.float64), 20_000
    x, eps = sample_bits(1, 12).double(), torch.randn(1, 7, sum(latents)).double()
    u = (torch.arange(points).double()[:, None] + 0.5) / points
    objective = ObjectiveConfig(name, 7, resample=2)
    target, reported = compute_resampled_surrogate(
        model, x.expand(points, -1), eps.expand(points, -1, -1), u, objective
    )
    log_w = oracle.log_weights(model, x, eps, "frozen weights" if name == "dreg" else "live")
    torch.testing.assert_close(reported, iwae(log_w).expand(points))
    for part, formula in [(model.encoders, FORMULAS[name][2] or iwae), (model.decoders, iwae)]:
        weights = list(part.parameters())
        actual, expected = compute_gradient(target / points, weights), compute_gradient(formula(log_w), weights)
        assert (actual - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize(
    ("limit", "same"),
    [
        (ObjectiveConfig("renyi", K, alpha=0), "iwae"),
        (ObjectiveConfig("renyi", K, alpha=1), "vae"),
        (ObjectiveConfig("renyi", K, alpha=1 - 1e-7), "vae"),
        (ObjectiveConfig("ciwae", K, beta=0), "iwae"),
        (ObjectiveConfig("ciwae", K, beta=1), "vae"),
        (ObjectiveConfig("miwae", K, m=1), "iwae"),
        (ObjectiveConfig("piwae", K, m=1), "iwae"),
        (ObjectiveConfig("miwae", 1, m=M), "vae"),
        (ObjectiveConfig("iwae", 1), "vae"),
    ],
)
def test_limits(limit, same):
    model, x, eps = make_model(), sample_bits(5, 12), torch.randn(5, limit.sample_count, 3)
    actual, expected = (
        compute_surrogate(model, x, eps, objective) for objective in (limit, ObjectiveConfig(same, limit.sample_count))
    )
    torch.testing.assert_close(actual[1], expected[1])
    torch.testing.assert_close(
        *(compute_gradient(target, list(model.parameters())) for target, _ in (actual, expected))
    )


def test_kl_weight_enters_the_surrogate_and_not_the_reported_bound():
    model, x, eps = make_model(dtype=torch.float64), sample_bits(5, 12).double(), torch.randn(5, K, 3).double()
    target, reported = compute_surrogate(model, x, eps, ObjectiveConfig("iwae", K), kl_weight=0.125)
    torch.testing.assert_close(reported, iwae(oracle.log_weights(model, x, eps)))
    torch.testing.assert_close(target, iwae(oracle.log_weights(model, x, eps, kl_weight=0.125)))


@pytest.mark.parametrize("kl_weight", [1.0, 0.25])
@pytest.mark.parametrize("resample", [0, 2])
@pytest.mark.parametrize("latents", [(1,), (1, 1)])
def test_dreg_is_unbiased_and_shortcuts_are_not(latents, resample, kl_weight):
    model = make_model(4, torch.float64, latents=latents, encoder_depth=0, decoder_depth=0)
    weights, x = list(model.encoders.parameters()), sample_bits(1, 4).double().expand(4000, -1)
    if len(latents) > 1:
        model.encoders[1][0].weight.data = torch.tensor([[0.8], [0.2]]).double()

    def estimate_dreg(eps):
        objective = ObjectiveConfig("dreg", 5, resample=resample)
        if resample:
            return compute_resampled_surrogate(model, x, eps, torch.rand(len(x), 1).double(), objective, kl_weight)[0]
        return compute_surrogate(model, x, eps, objective, kl_weight)[0]

    def build_squared_weight_estimator(density):
        return lambda eps: FORMULAS["dreg"][2](oracle.log_weights(model, x, eps, density, kl_weight))

    def standard_errors_from_iwae(estimator):
        differences = []
        for _ in range(30):
            eps = torch.randn(len(x), 5, len(latents)).double()
            differences.append(
                compute_gradient(estimator(eps) - iwae(oracle.log_weights(model, x, eps, kl_weight=kl_weight)), weights)
            )
        differences = torch.stack(differences)
        return (differences.mean(0).abs() / (differences.std(0) / 30**0.5 + 1e-12)).max()

    assert standard_errors_from_iwae(estimate_dreg) < 4
    if kl_weight < 1:
        assert standard_errors_from_iwae(build_squared_weight_estimator("frozen weights")) > 10
    if len(latents) > 1:
        assert standard_errors_from_iwae(build_squared_weight_estimator("frozen outputs")) > 10


@pytest.mark.parametrize("latents", [(3,), (3, 2)])
def test_dreg_takes_the_iwae_gradient_for_a_very_narrow_proposal(latents):
    model, x, eps = make_model(latents=latents), sample_bits(2, 12), torch.randn(2, 5, sum(latents))
    model.encoders[0][-1].bias.data[-1] = -30
    surrogates = (compute_surrogate(model, x, eps, ObjectiveConfig(name, 5), 0.5)[0] for name in ("dreg", "iwae"))
    torch.testing.assert_close(*(compute_gradient(surrogate, list(model.parameters())) for surrogate in surrogates))


@pytest.mark.parametrize("latents", [(3,), (3, 2)])
def test_dreg_has_less_variance_at_k_50(latents):
    model, x = make_model(latents=latents), sample_bits(2, 12)
    weights, noises = list(model.encoders.parameters()), torch.randn(100, 2, 50, sum(latents))

    def variance(name):
        targets = (compute_surrogate(model, x, eps, ObjectiveConfig(name, 50))[0] for eps in noises)
        return torch.stack([compute_gradient(target, weights) for target in targets]).var(0).sum()

    assert variance("dreg") < variance("iwae") / 10


@pytest.mark.parametrize(("name", "alpha"), [("iwae", 0), ("renyi", 0.5), ("renyi", 2)])
@torch.no_grad()
def test_bounds_agree_with_pyro(name, alpha):
    import pyro
    import pyro.distributions as dist

    model, x, eps = make_model(), sample_bits(1, 12), torch.randn(1, 20, 3)
    q = model.encode(x)

    class GivenNoise(dist.Normal):
        def rsample(self, sample_shape=()):
            return self.loc + self.scale * eps[0]

    def generate():
        z = pyro.sample("z", dist.Normal(torch.zeros(3), 1).to_event(1))
        pyro.sample("x", dist.Bernoulli(logits=model.decoders[0](z)).to_event(1), obs=x[0])

    def guide():
        pyro.sample("z", GivenNoise(q.mean.expand(20, 3), q.stddev.expand(20, 3)).to_event(1))

    elbo = pyro.infer.RenyiELBO(alpha, num_particles=20, max_plate_nesting=0, vectorize_particles=True)
    actual = compute_bound(
        sample_log_weights(model.condition_on(x), eps).log_w(), ObjectiveConfig(name, 20, alpha=alpha)
    )
    assert actual.item() == pytest.approx(-elbo.loss(generate, guide), abs=1e-5)
