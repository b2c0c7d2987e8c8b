"""Adaptive importance sampling, AIS, BDMC and Pareto k-hat, against exact likelihoods."""

import itertools
import json
import math

import custom_models
import numpy as np
import oracle
import pytest
import torch
from helpers import call_cli, evaluate_json, make_model, read_table, sample_bits
from processes import run_cli
from torch import nn

import iwae_dist
from iwae_dist import UserError, rng
from iwae_dist.config import EvalConfig
from iwae_dist.estimators import importance
from iwae_dist.estimators.methods import build_sampler
from iwae_dist.estimators.pareto import estimate_pareto_k
from iwae_dist.evaluation.bdmc import run_bdmc
from iwae_dist.runtime import compilation
from iwae_dist.runtime.distributed import DistributedContext

METHODS = {"adaptive": {}, "ais": {"ais_steps": 200}}


@torch.no_grad()
def build_linear_gaussian():
    """A correlated posterior, and an encoder that is far from it."""
    model = make_model(10, latents=(5,), likelihood="gaussian", encoder_depth=0, decoder_depth=0)
    decoder = model.decoders[0][0]
    decoder.weight.copy_(0.3 * torch.randn(10, 5) + 0.3 * torch.randn(10, 1))
    model.encoders[0][0].weight.mul_(0.3)
    std = model.decode(torch.zeros(5)).stddev
    return model, lambda x: oracle.linear_gaussian_log_likelihood(
        decoder.weight.detach(), decoder.bias.detach(), std, x
    )


@pytest.mark.parametrize(("method", "tolerance"), [("adaptive", 0.01), ("ais", 0.1)])
def test_linear_gaussian_closed_form(method, tolerance):
    model, compute_exact = build_linear_gaussian()
    exact = compute_exact(x := model.sample(200, seed=0))
    assert (exact - model.log_likelihood(x, 500, seed=0)).mean() > 2
    assert (exact - model.log_likelihood(x, seed=0, method=method, **METHODS[method])).mean().abs() < tolerance


def test_bdmc_brackets_the_closed_form():
    model, compute_exact = build_linear_gaussian()
    exact_nll = -compute_exact(model.sample(300, seed=0)).mean()
    short, long = (
        run_bdmc(model, 300, EvalConfig(2, ais_steps=steps), "fp32", False, 0, DistributedContext(), int)
        for steps in (5, 400)
    )
    assert short["nll_lower"] + 0.2 < exact_nll < short["nll_upper"] - 0.2
    assert long["gap"] < 0.15 and long["nll_lower"] - 0.03 < exact_nll < long["nll_upper"] + 0.03


@pytest.mark.parametrize(("method", "k"), [("adaptive", 20_000), ("ais", 32)])
def test_bimodal_posterior_against_a_grid_integral(method, k):
    class Encoder(nn.Linear):
        def forward(self, x):
            return (0 * super().forward(x) + torch.tensor([0.3, 0, 0.5, 0])).chunk(2, -1)

    class FoldedDecoder(nn.Linear):
        def forward(self, z):  # z and its mirror image are equally likely
            return 8 * super().forward(torch.stack([2 * z[:, 0].square() - 3, z[:, 1]], 1))

    torch.manual_seed(0)
    model = iwae_dist.build_model(Encoder(12, 4), decoder := FoldedDecoder(2, 12), (12,)).requires_grad_(False)
    x, (z, cell) = torch.bernoulli(decoder(torch.tensor([[1.3, 0.0]] * 40)).sigmoid()), oracle.build_grid(401, 5)
    pixels = torch.distributions.Bernoulli(logits=decoder(z.float()).double())
    log_joint = pixels.log_prob(x[:, None].double()).sum(-1) + torch.distributions.Normal(0, 1).log_prob(z).sum(-1)
    assert (log_joint.softmax(1) @ (z[:, 0].abs() < 0.5).double()).max() < 0.01  # nothing between the two modes
    error = model.log_likelihood(x, k, seed=0, method=method, **METHODS[method]) - (log_joint.logsumexp(1) + cell.log())
    assert error.mean().abs() < 0.06  # a missed mode would cost 0.69


@pytest.mark.parametrize(("method", "settings"), [("adaptive", {}), ("ais", {"ais_steps": 4})])
@pytest.mark.parametrize("latents", [(2,), (2, 2)])
def test_estimates_of_p_x_sum_to_one_even_from_two_samples(method, settings, latents):
    model = make_model(3, latents=latents, prior="mixture", components=2)
    for layer in (model.decoders[0][0], model.decoders[0][-1]):
        layer.weight.data *= 4
    every_x = torch.tensor(list(itertools.product([0.0, 1.0], repeat=3))).repeat(600, 1)
    log_p = model.log_likelihood(every_x, 2, method=method, **settings).view(600, 8)
    totals = log_p.exp().sum(1)
    assert abs(totals.mean() - 1) < 4 * totals.std() / math.sqrt(600) < 0.06


@pytest.mark.parametrize(("method", "settings"), [("adaptive", {}), ("ais", {"ais_steps": 10})])
def test_chunk_size_compilation_and_inference_mode_change_no_score(method, settings, monkeypatch):
    model, x = make_model(latents=(3, 2), dtype=torch.float64), sample_bits(5, 12).double()
    expected = model.log_likelihood(x, 40, seed=0, method=method, **settings)
    monkeypatch.setitem(importance.CHUNK_VALUES, "cpu", 800)
    with torch.inference_mode():
        torch.testing.assert_close(model.log_likelihood(x.clone(), 40, seed=0, method=method, **settings), expected)
    monkeypatch.setattr(
        compilation,
        "compile_function",
        lambda function, device: torch.compile(function, fullgraph=True, dynamic=False, backend="aot_eager"),
    )
    sampler = build_sampler(model, EvalConfig(40, method, **settings), "fp32", 5)
    assert sampler.compile(True, 5) is None and sampler.round_rows == 2
    log_w = sampler.sample_terms(x, rng.derive_keys(rng.hash_rows(x), 0, "evaluation")).sum(0)
    torch.testing.assert_close(log_w.exp().mean(1).log(), expected)
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(
    "build", [lambda: make_model(likelihood="logistic"), custom_models.build_stochastic], ids=["logistic", "custom"]
)
def test_methods_agree_on_other_models(build):
    model = build()
    x = model.sample(4, seed=0)
    expected = model.log_likelihood(x, 20_000, seed=0).mean()
    for method, settings in METHODS.items():
        assert abs(model.log_likelihood(x, seed=0, method=method, **settings).mean() - expected) < 0.15


@pytest.mark.parametrize("shape", [0.2, 0.7, 1.5])
def test_pareto_k_recovers_a_known_tail(shape):
    torch.manual_seed(0)
    assert estimate_pareto_k(-shape * torch.rand(200, 5000).log()).mean().item() == pytest.approx(
        (212 * shape + 5) / 222, abs=0.04
    )  # with its prior
    extremes = estimate_pareto_k(torch.stack([torch.zeros(100), 1e4 * torch.randn(100)]))
    assert extremes[0] == 0 and extremes[1] > 5


def test_results_name_the_method_and_say_when_the_bound_is_loose(tiny, tmp_path, capsys):
    options = {key: value for key, value in tiny.items() if key != "eval.k"} | {"eval.method": "adaptive"}
    results = iwae_dist.train("reference", options | {"out": tmp_path / "run"})
    assert (results["eval_method"], results["eval_k"]) == ("adaptive", 128) and "(adaptive)" in capsys.readouterr().out
    assert results["pareto_k"] < 0.7 and not results["is_likely_loose"]
    model = iwae_dist.load(tmp_path / "run")
    model.encoders[0][-1].bias.data[4:] -= 6  # a proposal far narrower than the posterior
    model.save_checkpoint(tmp_path / "narrow.safetensors")
    call_cli("evaluate", tmp_path / "narrow.safetensors", "--eval.k=1000")
    assert "Pareto k-hat" in (output := capsys.readouterr().out) and "likely to be loose" in output
    with pytest.raises(UserError, match="ais_steps has no effect"):
        evaluate_json(capsys, tmp_path / "run", "--eval.ais_steps=5")
    iwae_dist.train("reference", tiny | {"eval.k": 128, "out": tmp_path / "plain"})
    call_cli("report", tmp_path, "--out", tmp_path / "a.csv")
    assert [(row["eval_method"], row["difference"]) for row in read_table(tmp_path / "a.csv")] == [
        ("adaptive", ""),
        ("importance", ""),
    ]


def test_adaptive_and_bdmc_do_not_depend_on_the_ranks(tiny_run, tmp_path, capsys):
    args = ["evaluate", tiny_run, "--eval.method=adaptive", "--train.precision=fp32", "--scores"]
    call_cli(*args, tmp_path / "1.csv")
    run_cli([*args, tmp_path / "2.csv"], ranks=2)
    one, two = ([float(row["log_likelihood"]) for row in read_table(tmp_path / f"{n}.csv")] for n in (1, 2))
    np.testing.assert_allclose(two, one, atol=2e-3, rtol=0)
    args = ["bdmc", tiny_run, "--n=3", "--eval.ais_steps=5", "--train.precision=fp32", "--json"]
    capsys.readouterr()
    call_cli(*args)
    output = capsys.readouterr()
    one, two = json.loads(output.out), json.loads(run_cli(args, ranks=2).stdout)
    assert two["estimators"]["adaptive"]["nll"] == pytest.approx(one["estimators"]["adaptive"]["nll"], abs=2e-3)
    assert two["nll_lower"] == pytest.approx(one["nll_lower"], abs=0.2) and "the model's own samples" in output.err
