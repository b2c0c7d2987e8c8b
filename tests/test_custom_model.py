"""The user's own modules and arrays, and what `train` leaves of the caller's process."""

import copy
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import custom_models
import pytest
import torch
from helpers import (
    DIGITS,
    ROOT,
    TINY,
    assert_same_run,
    build_train_args,
    evaluate_json,
    make_job,
    read_history,
    read_results,
)
from processes import run_cli, run_script
from torch import distributions, nn

import iwae_dist
from iwae_dist import StopRequested, UserError
from iwae_dist.runtime import compilation
from iwae_dist.training import plan
from iwae_dist.training.step import Step

X = torch.tensor(DIGITS[:103] > 127).float()[:, None]
OPTIONS = {key: value for key, value in TINY.items() if not key.startswith("model.")} | {"optimizer.lr": 0.01}
OBJECTIVES = {"vae": {}, "iwae": {}, "dreg": {}, "miwae": {"m": 2}, "ciwae": {}, "piwae": {"m": 2}, "renyi": {}}


def train(model, out, **options):
    options = OPTIONS | {key.replace("__", "."): value for key, value in options.items()} | {"out": out}
    return iwae_dist.train("reference", options, model=model, train_data=X[:90], test_data=X[90:].numpy())


@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_objective_trains_the_users_modules_in_place(name, tmp_path):
    model = custom_models.build()
    before, decoder = copy.deepcopy(model), model.decoders[0].module
    settings = {f"objective.{key}": value for key, value in OBJECTIVES[name].items()}
    results = train(model, tmp_path, objective__name=name, **settings)
    assert results["test_nll"] == pytest.approx(-model.log_likelihood(X[90:], 20, seed=0).mean().item(), abs=1e-3)
    assert results["test_nll"] < -before.log_likelihood(X[90:], 20, seed=0).mean() - 100
    assert decoder[0].bias.equal(before.decoders[0].module[0].bias) and model.encoders[0].module.unused.eq(1).all()
    assert decoder[2].weight is model.encoders[0].module.trunk[-2].weight
    assert [path.name for path in tmp_path.rglob("*.npy")] == ["test-scores.npy"]  # no copy of the arrays


def test_log_weights_and_loss_match_torch_distributions():
    model = custom_models.build()
    torch.manual_seed(3)
    mean, log_variance = model.encoders[0].module(X[:5])
    q = distributions.Normal(mean[:, None], (log_variance[:, None] / 2).exp())
    z = q.mean + q.stddev * torch.randn(5, 6, 4)
    pixels = distributions.Bernoulli(logits=model.decoders[0].module(z.flatten(0, 1)).view(5, 6, 784))
    log_w = pixels.log_prob(X[:5].view(5, 1, 784)).sum(-1) + (
        distributions.Normal(0, 1).log_prob(z) - q.log_prob(z)
    ).sum(-1)
    torch.testing.assert_close(model.log_weights(X[:5], 6, seed=3), log_w)
    expected = -(log_w.view(5, 2, 3).logsumexp(-1).mean() - torch.tensor(3.0).log())
    actual = model.loss(X[:5], "miwae", k=3, m=2, seed=3)
    weight = model.encoders[0].module.head.weight
    torch.testing.assert_close(
        (actual, *torch.autograd.grad(actual, weight)), (expected, *torch.autograd.grad(expected, weight))
    )
    with pytest.raises(UserError, match="beta has no effect"):
        model.loss(X[:5], "iwae", beta=0.3)


def test_dropout_and_batch_norm_resume_exactly_and_no_score_depends_on_its_batch(tmp_path, monkeypatch):
    model = custom_models.build_stochastic()
    train(model, tmp_path / "whole")
    assert (
        model.training
        and model.encoders[0].module.trunk[2].num_batches_tracked == 6 * read_results(tmp_path / "whole")["best_epoch"]
    )
    torch.testing.assert_close(model.log_likelihood(X[:1], 9, seed=0), model.log_likelihood(X[:7], 9, seed=0)[:1])
    run_step = Step.__call__

    def signal_step(step, batch, step_index):
        run_step(step, batch, step_index)
        if step_index == 7:
            os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(StopRequested) as stop:
        patch.setattr(Step, "__call__", signal_step)
        train(custom_models.build_stochastic(), tmp_path / "parts")
    assert not isinstance(stop.value, Exception)  # so that `except ValueError` does not take it for bad input
    train(custom_models.build_stochastic(), tmp_path / "parts")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_traced_modules_match_eager_ones_and_warm_up_changes_no_buffer(tiny, monkeypatch):
    monkeypatch.setattr(
        compilation,
        "compile_function",
        lambda function, device: torch.compile(function, fullgraph=True, dynamic=False, backend="aot_eager"),
    )
    states = []
    for mode in (False, True):
        model = custom_models.build_stochastic()
        job = make_job(
            OPTIONS | {"data.path": tiny["data.path"], "train.compile": mode, "objective.name": "dreg"}, model=model
        )
        step, before = Step(job), copy.deepcopy(model.state_dict())
        step.warm_up(batch := next(job.batches.iterate_batches(0)))
        torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
        step(batch, 0)
        states.append(step.get_state() | dict(model.named_buffers()))
    assert step.compile_skip_reason is None
    torch.testing.assert_close(*states, atol=1e-3, rtol=1e-3)


def test_module_that_does_not_compile_runs_eagerly_and_says_so(tmp_path, capsys, monkeypatch):
    class Untraceable(nn.Linear):
        def forward(self, z):
            return super().forward(z if z.sum() > 0 else z * 1)

    monkeypatch.setattr(
        compilation,
        "compile_function",
        lambda function, device: torch.compile(function, fullgraph=True, backend="eager"),
    )
    model = iwae_dist.build_model(custom_models.Encoder(), Untraceable(4, 784), (1, 28, 28))
    assert not train(model, tmp_path, train__compile=True)["compiled"]
    assert "continuing in eager mode; compilation failed" in capsys.readouterr().out


def test_factory_gives_the_same_run_on_two_ranks_and_serves_the_commands(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(ROOT / "tests")
    options = (
        OPTIONS
        | {key: tiny[key] for key in ("data.path", "data.test_path")}
        | {"model.factory": "custom_models:build", "optimizer.lr": 0.001}
    )
    run_cli(build_train_args(options | {"wandb.mode": "offline"}, tmp_path / "two"), ranks=2)
    results = iwae_dist.train("reference", options | {"out": tmp_path / "one"})
    assert_same_run(tmp_path / "one", tmp_path / "two", atol=1e-4)
    assert list(tmp_path.glob("two/wandb/offline-run-*"))
    assert evaluate_json(capsys, tmp_path / "one", "--model.factory=custom_models:build")["test_nll"] == pytest.approx(
        results["test_nll"]
    )
    with pytest.raises(UserError, match=r"model=iwae_dist\.build_model.*--model\.factory"):
        evaluate_json(capsys, tmp_path / "one")  # the stored name is never imported


def test_saved_model_loads_in_place_and_fine_tunes(tmp_path):
    model = custom_models.build()
    train(model, tmp_path / "run")
    model.save_checkpoint(tmp_path / "a.safetensors")
    for fresh in (custom_models.build(), custom_models.build()):
        assert iwae_dist.load(tmp_path / "a.safetensors", model=fresh) is fresh
        torch.testing.assert_close(fresh.state_dict(), model.state_dict())
    assert train(fresh, tmp_path / "child", optimizer__lr=5)["best_epoch"] == 0
    train(finished := custom_models.build(), tmp_path / "run")
    torch.testing.assert_close(finished.state_dict(), model.state_dict())
    with pytest.raises(UserError, match="in the checkpoint and"):
        iwae_dist.load(tmp_path / "run", model=custom_models.build_stochastic())
    with pytest.raises(UserError, match="the model's modules differ"):
        train(custom_models.build_stochastic(), tmp_path / "run")
    assert [
        tuple(output.shape) for output in (model.sample(2), model.reconstruct(X[:2]), model.impute(X[:2], X[0] > 0))
    ] == [(2, 1, 28, 28)] * 3


def test_users_prior_and_bound_replace_the_built_in_ones(tmp_path):
    prior = distributions.Independent(distributions.Normal(torch.zeros(4), 1), 1)
    train(custom_models.build(prior=prior, bound=lambda log_w: log_w.mean(-1)), tmp_path / "custom")
    train(custom_models.build(), tmp_path / "vae", objective__name="vae")
    curves = [  # without the active units, which a user's prior counts by direction
        [(row["train_bound"], row["validation_nll"], row["kl"]) for row in read_history(tmp_path / name)]
        for name in ("custom", "vae")
    ]
    torch.testing.assert_close(*curves, atol=1e-2, rtol=1e-4)
    with pytest.raises(UserError, match="has a bound of its own"):
        train(custom_models.build(bound=lambda log_w: log_w.mean(-1)), tmp_path / "both", objective__name="dreg")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"decoder": nn.Linear(4, 780)}, r"must return shape \(2, 1, 28, 28\) or \(2, 784\), not \(2, 780\)"),
        ({"decoder": nn.Linear(5, 784)}, r"decoder fails on an input of shape \(2, 4\)"),
        ({"encoder": nn.Flatten()}, r"\(mean, log_variance\).* not \(2, 784\)"),
        ({"likelihood": "logistic"}, r"\(2, 2, 28, 28\) or \(2, 1568\)"),
        ({"prior": distributions.Normal(0, 1)}, r"must return shape \(2,\), not \(2, 4\)"),
        ({"bound": torch.mean}, r"must return shape \(2,\), not \(\)"),
    ],
)
def test_wrong_output_shape_is_refused(arguments, cause):
    with pytest.raises(UserError, match=cause):
        iwae_dist.build_model(
            **{"encoder": custom_models.Encoder(), "decoder": nn.Linear(4, 784), "input_shape": (1, 28, 28)} | arguments
        )


def test_micro_batches_with_batch_norm_and_built_in_settings_are_refused(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"model\.widths has no effect"):
        train(custom_models.build(), tmp_path, model__widths=9)
    monkeypatch.setattr(plan, "BYTES_PER_ACTIVATION", plan.get_memory_budget() / 2e5)
    with pytest.raises(UserError, match="batch norm rules out micro-batches"):
        train(custom_models.build_stochastic(), tmp_path)


def test_batch_norm_turns_a_presets_averaging_off_and_refuses_an_explicit_one(tiny):
    options = {key: value for key, value in tiny.items() if not key.startswith("model.")}
    assert make_job(options, "mnist", model=custom_models.build()).config.train.averaging == 0.2
    assert make_job(options, "mnist", model=custom_models.build_stochastic()).config.train.averaging == 0
    with pytest.raises(UserError, match=r"train\.averaging must be 0 with batch norm"):
        make_job(options | {"train.averaging": 0.2}, model=custom_models.build_stochastic())


def test_train_is_independent_of_the_callers_modes_and_threads(tiny, tiny_run, tmp_path):
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        iwae_dist.train("reference", tiny | {"out": tmp_path / "modes"})
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: iwae_dist.train("reference", tiny | {"out": tmp_path / name}), "abc"))
    for name in ("modes", *"abc"):
        assert_same_run(tmp_path / name, tiny_run)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("order", ["create(); train()", "train(); create()"])
def test_callers_own_accelerator_works_before_and_after(order, tiny, tmp_path):
    script = (
        "import iwae_dist, accelerate\n"
        f"train = lambda: iwae_dist.train('reference', {tiny})\n"
        "create = lambda: print('accelerator', accelerate.Accelerator(mixed_precision='bf16').mixed_precision)\n"
    )
    (tmp_path / "script.py").write_text(script + order)
    output = run_script(["script.py"], cwd=tmp_path).stdout
    assert "accelerator bf16" in output and "on cpu, fp32" in output
