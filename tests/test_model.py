"""Densities and likelihood estimates, against exact answers."""

import itertools
import math

import numpy as np
import oracle
import pytest
import torch
from helpers import make_model, sample_bits
from hypothesis import given, settings
from hypothesis import strategies as st

import iwae_dist
from iwae_dist import rng
from iwae_dist.estimators import importance
from iwae_dist.estimators.log_weights import sample_log_weights, sample_noise
from iwae_dist.model.cost import measure_cost
from iwae_dist.model.likelihoods import Bernoulli, Gaussian, Logistic
from iwae_dist.model.networks import ReLU
from iwae_dist.runtime.cpu import configure_cpu_runtime
from iwae_dist.runtime.precision import DTYPES, autocast


@pytest.mark.parametrize("prior", ["normal", "mixture"])
def test_prior_integrates_to_one_and_its_samples_follow_it(prior):
    model = make_model(latents=(2,), prior=prior, components=5, dtype=torch.float64).requires_grad_(False)
    for weight in model.prior.parameters():
        weight.add_(0.3 * torch.randn_like(weight))
    z, cell = oracle.build_grid(limit=12)
    mass = model.prior(z).exp() * cell
    assert mass.sum() == pytest.approx(1, abs=1e-8)
    samples = model.prior.sample(200_000)
    for power in (1, 2):
        torch.testing.assert_close((samples**power).mean(0), mass @ z**power, atol=0.03, rtol=0)


def test_bernoulli_sums_to_one():
    every_x = torch.tensor(list(itertools.product([0.0, 1.0], repeat=10)))
    assert Bernoulli(10)(4 * torch.randn(10), every_x).logsumexp(0) == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("size", [1, 113, 784, 3072])
@pytest.mark.parametrize("scale", [0, 5, 100])
def test_bernoulli_blocks_match_torch(size, scale):
    logits, x = scale * torch.randn(3, size), sample_bits(3, size)
    expected = torch.distributions.Bernoulli(logits=logits.double()).log_prob(x.double()).sum(-1)
    torch.testing.assert_close(Bernoulli(size)(logits, x).double(), expected, rtol=1e-5, atol=1e-5)


def test_gaussian_integrates_to_one_in_the_units_of_the_data():
    likelihood = Gaussian(1)
    likelihood.shift.fill_(40)
    likelihood.scale.fill_(7)
    x = torch.linspace(0, 80, 8001)[:, None]
    assert likelihood(torch.tensor([0.3]), x).exp().sum().item() * 0.01 == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("loc", [-100.0, -2.0, 0.3, 2.0, 100.0])
@pytest.mark.parametrize("log_scale", [-100.0, -3.0, 0.0, 100.0])
def test_logistic_sums_to_one_and_matches_its_cdf(loc, log_scale):
    output, levels = torch.tensor([loc, log_scale], requires_grad=True), torch.arange(256)[:, None] / 255
    log_mass, pixel = Logistic(1)(output, levels), Logistic(1).get_distribution(output.detach())
    edges = (torch.arange(255).double() + 0.5) / 255
    cdf = torch.cat([torch.zeros(1), ((edges - pixel.loc) / pixel.log_scale.exp()).sigmoid(), torch.ones(1)])
    assert log_mass.logsumexp(0).item() == pytest.approx(0, abs=1e-4)
    torch.testing.assert_close(log_mass.exp().double(), cdf.diff(), atol=1e-4, rtol=0)
    assert torch.autograd.grad(log_mass.sum(), output)[0].isfinite().all()
    mean = (cdf.diff() @ levels.double()).item()
    assert pixel.mean.item() == pytest.approx(mean, abs=0.6 / 255)
    assert pixel.sample((20_000,)).mean().item() == pytest.approx(mean, abs=0.02)


def test_custom_gradients_match_finite_differences():
    torch.manual_seed(0)
    output, x = torch.randn(2, 3, 8).double().requires_grad_(), torch.tensor([0, 1, 130, 255]).double() / 255
    output.data[0, :, 4:] -= 3  # narrow bins too
    assert torch.autograd.gradcheck(lambda output: Logistic(4).double()(output, x), output, atol=1e-4)
    assert torch.autograd.gradcheck(Bernoulli(8), (output, torch.rand(2, 1, 8).double().requires_grad_()))
    assert torch.autograd.gradcheck(ReLU(), output)


def test_denormals_are_flushed_on_every_thread_during_a_call_only():
    def count_flushed():
        return int((torch.full((10**6,), 1e-30) * 1e-10 == 0).sum())

    torch.set_num_threads(2)
    try:
        assert count_flushed() == 0
        with configure_cpu_runtime():
            make_model().log_likelihood(sample_bits(1, 12), k=2)
            assert count_flushed() == 10**6
        assert count_flushed() == 0
    finally:
        torch.set_num_threads(1)


def test_mixture_density_ignores_the_callers_matmul_precision():
    prior, precisions = make_model(prior="mixture").prior, []

    class MatmulRecorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if "matmul" in func.__name__:
                precisions.append(torch.backends.cuda.matmul.fp32_precision)
            return func(*args, **(kwargs or {}))

    torch.set_float32_matmul_precision("medium")
    try:
        with MatmulRecorder():
            prior(torch.randn(5, 3))
        assert precisions == ["ieee"] and torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_chunk_size_counts_mixture_components():
    assert measure_cost(make_model()).largest_per_sample == 12
    assert measure_cost(make_model(prior="mixture", components=500)).largest_per_sample == 500


@pytest.mark.parametrize("latents", [(2,), (1, 1)])
@pytest.mark.parametrize("prior", ["normal", "mixture"])
@torch.no_grad()
def test_estimates_match_grid_integration(latents, prior):
    model, x = make_model(latents=latents, prior=prior, components=3), sample_bits(4, 12)
    model.decoders[0][0].weight.mul_(3)
    model.decoders[0][-1].weight.mul_(3)
    exact_model = make_model(latents=latents, prior=prior, components=3, dtype=torch.float64)
    exact_model.load_state_dict(model.state_dict())
    z, cell = oracle.build_grid(201)
    log_joint = oracle.log_joint(exact_model, x.double(), z[None].split(latents, -1))
    exact = (log_joint.logsumexp(1) + cell.log()).float()
    torch.testing.assert_close(model.log_likelihood(x, k=100_000, seed=0), exact, atol=0.02, rtol=0)
    exact_mean = (log_joint.softmax(1) @ z).float()
    torch.testing.assert_close(model.posterior_mean(x, k=100_000, seed=0), exact_mean, atol=0.03, rtol=0)

    pixels = exact_model.decode(z[:, : latents[0]]).mean
    mean_reconstruction = model.reconstruct(x.repeat(1000, 1), k=100).view(1000, 4, 12).mean(0)
    torch.testing.assert_close(mean_reconstruction, (log_joint.softmax(1) @ pixels).float(), atol=0.03, rtol=0)

    hidden = torch.arange(12) >= 7
    hidden_terms = x[:, 7:].double() @ pixels[:, 7:].log().T + (1 - x[:, 7:].double()) @ (1 - pixels[:, 7:]).log().T
    expected = ((log_joint - hidden_terms).softmax(1) @ pixels).float().where(hidden, x)
    filled = model.impute(x.masked_fill(hidden, math.nan), hidden, k=5000, seed=0, chains=2, rounds=2)
    torch.testing.assert_close(filled, expected, atol=0.02, rtol=0)

    log_prior = oracle.log_joint(exact_model, torch.zeros(1, 12).double(), z[None].split(latents, -1))[0]
    marginal = (log_prior - (1 - pixels).log().sum(1)).softmax(0) @ pixels
    torch.testing.assert_close(model.sample(50_000, seed=0).mean(0), marginal.float(), atol=0.015, rtol=0)


@torch.no_grad()
def build_linear_gaussian():
    """With orthogonal loadings the true posterior is diagonal, so the encoder can hold it."""
    model = make_model(6, torch.float64, latents=(2,), likelihood="gaussian", encoder_depth=0, decoder_depth=0)
    encoder, decoder = model.encoders[0][0], model.decoders[0][0]
    decoder.weight.copy_(torch.linalg.qr(torch.randn(6, 2)).Q * torch.tensor([1.5, 0.7]))
    std = model.decode(torch.zeros(2)).stddev
    variance = 1 / (1 + (decoder.weight / std[:, None]).square().sum(0))
    gain = variance[:, None] * decoder.weight.T / std**2
    encoder.weight.copy_(torch.cat([gain, torch.zeros(2, 6)]))
    encoder.bias.copy_(torch.cat([-gain @ decoder.bias, variance.log()]))
    x = model.sample(300, seed=0)
    return model, x, oracle.linear_gaussian_log_likelihood(decoder.weight, decoder.bias, std, x)


def test_the_true_posterior_makes_every_log_weight_exact():
    model, x, exact = build_linear_gaussian()
    log_w = model.log_weights(x, 7)
    torch.testing.assert_close(log_w, exact[:, None].expand(-1, 7), atol=1e-4, rtol=0)


def test_the_bound_rises_with_k_to_the_likelihood():
    model, x, exact = build_linear_gaussian()
    model.encoders[0][0].bias.data += torch.tensor([0.5, -0.5, 2, 2])
    errors = [(exact - model.log_likelihood(x, k, seed=0)).mean().item() for k in (1, 5, 50, 5000)]
    assert errors == sorted(errors, reverse=True)
    assert errors[0] > 1 and abs(errors[-1]) < 0.01


def test_training_recovers_a_linear_gaussian_likelihood(tmp_path):
    model, _, _ = build_linear_gaussian()
    x = 100 + 20 * model.sample(4500, seed=1)
    np.save(tmp_path / "train.npy", x[:4000])
    np.save(tmp_path / "test.npy", x[4000:])
    decoder, std = model.decoders[0][0], model.decode(torch.zeros(2)).stddev
    exact = oracle.linear_gaussian_log_likelihood(20 * decoder.weight, 100 + 20 * decoder.bias, 20 * std, x[4000:])
    config = {
        "out": tmp_path / "run",
        "data": {"path": tmp_path / "train.npy", "test_path": tmp_path / "test.npy"},
        "model": {"latents": 2, "likelihood": "gaussian", "encoder_depth": 0, "decoder_depth": 0},
        "optimizer": {"lr": 0.03, "schedule": "linear"},
        "train": {"epochs": 25, "precision": "fp32"},
        "wandb": {"mode": "disabled"},
    }
    assert iwae_dist.train("reference", config)["test_nll"] == pytest.approx(-exact.mean().item(), abs=0.04)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_extreme_logits_stay_finite_and_sums_stay_in_fp32(precision):
    model, x = make_model(784, prior="mixture"), sample_bits(4, 784)
    model.decoders[0][-1].bias.data = 200 * sample_bits(784).flip(0) - 100
    with autocast(x.device, precision):
        samples = sample_log_weights(model.condition_on(x), eps := torch.randn(4, 5, 3))
        logits = model.decoders[0](samples.z[0])
    samples.log_w().logsumexp(1).mean().backward()
    assert logits.dtype == DTYPES[precision]
    assert samples.log_likelihood.dtype == samples.log_ratio.dtype == torch.float32
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    exact = torch.distributions.Bernoulli(logits=logits.double()).log_prob(x[:, None].double()).sum(-1)
    torch.testing.assert_close(samples.log_likelihood.double(), exact, rtol=1e-6, atol=0)
    torch.testing.assert_close(
        samples.log_ratio, sample_log_weights(model.condition_on(x), eps).log_ratio, rtol=0, atol=0.05
    )


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(n=st.integers(1, 9), k=st.integers(1, 70), chunk_values=st.integers(1, 2000), is_padded=st.booleans())
def test_chunking_changes_no_sample(n, k, chunk_values, is_padded):
    model, x = make_model(latents=(3, 2)), sample_bits(n, 12)
    densities, key = model.condition_on(x), rng.derive_keys(rng.hash_rows(x), 0, "evaluation")
    samples = sample_log_weights(densities, sample_noise(densities, key, k))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(importance.CHUNK_VALUES, "cpu", chunk_values)
        sampler = importance.ImportanceSampler(model, k)
        sampler.is_compiled = is_padded  # the compiled path's shapes, without waiting for the compiler
        torch.testing.assert_close(sampler.sample_terms(x, key).sum(0), samples.log_w())
        expected = (samples.log_w().softmax(1)[..., None] * torch.cat(samples.z, -1)).sum(1)
        torch.testing.assert_close(model.posterior_mean(x, k, seed=0), expected)


def test_noise_is_standard_normal_and_uncorrelated():
    eps = rng.sample_normal(
        rng.split_keys(rng.derive_keys(torch.arange(200), 0), 1000), 5
    ).double()  # (example, draw, unit)
    ordered, n = eps.flatten().sort().values, eps.numel()
    assert (torch.special.ndtr(ordered) - torch.arange(n) / n).abs().max() < 1.63 / math.sqrt(n)  # Kolmogorov, 1%
    assert (eps**4).mean() == pytest.approx(3, abs=0.04)
    for values in (eps, (eps**2 - 1) / math.sqrt(2)):
        for axis, shift in itertools.product(range(3), (1, 2)):
            assert abs((values * values.roll(shift, axis)).mean()) < 4 / math.sqrt(n)
