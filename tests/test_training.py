"""The loop, in one process."""

import json
import math

import numpy as np
import oracle
import pytest
import torch
import yaml
from helpers import DIGITS, VARIANTS, assert_same_run, make_job, read_final_state, read_history, read_results
from safetensors.torch import load_file

import iwae_dist
from iwae_dist import StopRequested, UserError, rng
from iwae_dist.config import EvalConfig
from iwae_dist.data.examples import to_model_input
from iwae_dist.evaluation.evaluator import Evaluator
from iwae_dist.presets import resolve_config
from iwae_dist.runtime.distributed import DistributedContext
from iwae_dist.training.loop import Trainer
from iwae_dist.training.schedules import get_lr_factor


def test_the_run_directory(tiny_run):
    names = {"config.yaml", "metrics.jsonl", "results.json", "model.safetensors", "checkpoints", "samples.png"}
    assert names <= {path.name for path in tiny_run.iterdir()}
    results = read_results(tiny_run)
    assert [results[key] for key in ("test_examples", "eval_k", "world_size", "precision", "epochs")] == [
        13,
        20,
        1,
        "fp32",
        4,
    ]
    assert min(results[key] for key in ("test_nll_se", "train_images_per_second", "train_seconds", "eval_seconds")) > 0
    assert [(row["epoch"], row["step"]) for row in read_history(tiny_run)] == [(1, 6), (2, 12), (3, 18), (4, 24)]
    assert resolve_config("reference").eval.k == 5000


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_learns_and_resumes_exactly(variant, precision, tiny, tmp_path, monkeypatch):
    options = tiny | VARIANTS[variant] | {"train.precision": precision, "optimizer.lr": 0.005}
    iwae_dist.train("reference", options | {"out": tmp_path / "whole"})
    curve = [row["validation_nll"] for row in read_history(tmp_path / "whole")]
    assert curve[-1] < curve[0] - 4
    with monkeypatch.context() as patch:
        polls = iter(range(100))
        patch.setattr(DistributedContext, "stop_requested", property(lambda _: next(polls) >= 2))
        for _ in range(3):
            with pytest.raises(StopRequested):
                iwae_dist.train("reference", options | {"out": tmp_path / "parts"})
    iwae_dist.train("reference", options | {"out": tmp_path / "parts"})
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_averaging_validates_and_saves_the_moving_average_and_changes_no_step(tiny, tmp_path, monkeypatch):
    options = tiny | {"train.epochs": 6, "optimizer.lr": 0.005, "optimizer.name": "muon"}
    snapshots, validate = [], Trainer.validate

    def record_and_validate(trainer):
        snapshots.append({name: weight.double() for name, weight in trainer.job.model.state_dict().items()})
        validate(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "validate", record_and_validate)
        iwae_dist.train("reference", options | {"out": tmp_path / "plain"})

    def stop_after_four_epochs(trainer):
        validate(trainer)
        if trainer.progress.epoch == 4:
            raise StopRequested("stopped")

    options |= {"train.averaging": 1, "out": tmp_path / "averaged"}
    with monkeypatch.context() as patch, pytest.raises(StopRequested):
        patch.setattr(Trainer, "validate", stop_after_four_epochs)
        iwae_dist.train("reference", options)
    # The windows are 1, 2, 3 and 3 epochs: the mean of three, and then a third of the way to the fourth.
    coefficients = [2 / 9, 2 / 9, 2 / 9, 1 / 3]
    expected = {
        name: sum(c * weights[name] for c, weights in zip(coefficients, snapshots[:4], strict=True)).float()
        for name in snapshots[0]
    }
    job = make_job(options)
    job.model.load_state_dict(expected)
    validator = Evaluator(job.model, [job.splits["validation"]], EvalConfig(4), "fp32", job.context, is_test=False)
    assert read_history(tmp_path / "averaged")[3]["validation_nll"] == pytest.approx(validator().nll, abs=1e-3)
    torch.testing.assert_close(load_file(tmp_path / "averaged/model.safetensors"), expected)

    iwae_dist.train("reference", options)
    plain, averaged = (read_history(tmp_path / name) for name in ("plain", "averaged"))
    assert [row["train_bound"] for row in plain] == [row["train_bound"] for row in averaged]
    assert [a == b for a, b in zip(plain, averaged, strict=True)] == [1, 0, 0, 0, 0, 1]


@pytest.mark.parametrize(("row_count", "expected"), [(200, 64), (1600, 100), (8100, 500)])
def test_a_small_set_lowers_a_presets_batch_size_but_not_a_given_or_stored_one(row_count, expected, tmp_path):
    bits = np.random.default_rng(0).random((row_count + 20, 40)) < 0.5
    np.savez(tmp_path / "bits.npz", train=bits[20:], valid=bits[:10], test=bits[10:20])
    options = {"data.path": tmp_path / "bits.npz"}
    config = make_job(options, "mnist").config
    assert (config.train.batch_size, config.train.epochs, config.model.latents) == (expected, 84, (32,))
    given = make_job(options | {"train.batch_size": 500}, "mnist").config
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(given.to_dict()))
    assert given.train.batch_size == make_job({}, tmp_path / "config.yaml").config.train.batch_size == 500


def test_an_image_preset_sizes_a_table_as_tabular_does(tmp_path):
    np.savetxt(tmp_path / "x.csv", np.random.default_rng(0).normal(size=(300, 3)), delimiter=",")
    configs = [make_job({"data.path": tmp_path / "x.csv"}, preset).config for preset in ("mnist", "tabular")]
    actual, expected = ((config.train.batch_size, config.train.epochs, config.model.latents) for config in configs)
    assert actual == expected and actual[2] == (3,)


def test_early_k_holds_for_its_fraction_of_training(tiny, tmp_path):
    runs = {"both": {"objective.early_k": 1, "objective.early_share": 0.5}, "early": {"objective.k": 1}}
    for name, options in runs.items():
        iwae_dist.train("reference", tiny | options | {"out": tmp_path / name})
    assert [a == b for a, b in zip(*(read_history(tmp_path / name) for name in runs), strict=True)] == [1, 1, 0, 0]


def test_the_logged_bound_is_the_mean_over_the_whole_epoch(tiny, tmp_path):
    options = tiny | {"optimizer.lr": 0, "train.epochs": 1, "objective.name": "dreg", "out": tmp_path}
    iwae_dist.train("reference", options)
    job = make_job(options | {"train.batch_size": 1000})
    values, (pixel_key, latent_key), _ = next(job.batches.iterate_batches(0))
    eps = rng.sample_normal(rng.split_keys(latent_key, 3), 4).double()
    log_w = oracle.log_weights(job.model.double(), to_model_input(values, pixel_key, "dynamic").double(), eps)
    assert read_history(tmp_path)[0]["train_bound"] == pytest.approx(log_w.exp().mean(1).log().mean().item(), abs=1e-3)


def test_the_model_file_is_the_best_by_validation(tiny, tmp_path):
    options = {"model.widths": 64, "optimizer.lr": 0.02, "train.epochs": 60, "data.binarize": "threshold"}
    results = iwae_dist.train("reference", tiny | options | {"out": tmp_path / "long"})
    curve = [row["validation_nll"] for row in read_history(tmp_path / "long")]
    assert results["best_epoch"] == 1 + np.argmin(curve) < 60
    short = iwae_dist.train(
        "reference", tiny | options | {"out": tmp_path / "short", "train.epochs": results["best_epoch"]}
    )
    assert short["test_nll"] == results["test_nll"]


def test_weights_do_not_depend_on_the_test_set(tiny, tiny_run, tmp_path):
    np.save(tmp_path / "other.npy", 255 - DIGITS[:5])
    iwae_dist.train("reference", tiny | {"data.test_path": tmp_path / "other.npy", "out": tmp_path / "run"})
    torch.testing.assert_close(read_final_state(tmp_path / "run"), read_final_state(tiny_run), atol=0, rtol=0)


def test_grey_pixels_are_declared_no_likelihood(tiny, tiny_run, tmp_path, capsys):
    results = iwae_dist.train("reference", tiny | {"data.binarize": "none", "out": tmp_path})
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("1 process on cpu, fp32, not compiled (too short") and "81 train" in lines[0]
    assert sum(line.startswith("epoch ") for line in lines) == 4
    assert not results["is_likelihood"] and any("no likelihood" in line for line in lines)
    assert read_results(tiny_run)["is_likelihood"]


def test_divergence_stops_the_run_and_keeps_good_weights(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("iwae_dist.training.schedules.get_lr_factor", lambda _, fraction: 1 if fraction < 0.3 else 1e33)
    with pytest.raises(UserError, match="diverged"):
        iwae_dist.train("reference", tiny | {"checkpoint.every_seconds": 0, "out": tmp_path})
    assert not (tmp_path / "results.json").exists()
    assert iwae_dist.load(tmp_path).log_likelihood(torch.zeros(1, 784), k=5).isfinite().all()
    assert all(tensor.isfinite().all() for tensor in read_final_state(tmp_path).values())


def test_steps_that_are_never_finite_stop_the_run(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("iwae_dist.training.step.get_kl_weight", lambda *_: math.inf)
    with pytest.raises(UserError, match="steps in a row"):
        iwae_dist.train(
            "reference",
            tiny | {"objective.kl_warmup": 1, "train.epochs": 20, "checkpoint.every_seconds": 0, "out": tmp_path},
        )
    assert not list(tmp_path.glob("checkpoints/*"))


def test_the_papers_schedule():
    expected = [10 ** (-stage / 7) for stage in range(8) for _ in range(3**stage)]
    assert [get_lr_factor("stages", epoch * 2980 / (3280 * 2980)) for epoch in range(3280)] == expected


def test_diagnostics_match_their_definitions(tiny, tmp_path):
    options = {"model.latents": "4,3", "data.binarize": "threshold", "optimizer.lr": 0.02, "out": tmp_path}
    results = json.loads(json.dumps(iwae_dist.train("reference", tiny | options)))
    model, x = iwae_dist.load(tmp_path), torch.tensor(DIGITS[90:103] > 127).flatten(1).float()
    with torch.no_grad():
        eps = rng.sample_normal(rng.split_keys(rng.derive_keys(rng.hash_rows(x), 0, "evaluation"), 20), 7)
        log_w, log_likelihood = (oracle.log_weights(model, x, eps, kl_weight=weight).double() for weight in (1, 0))
        first = model.encode(x).mean
        second = model.encoders[1](first)[:, :3]
    w, scores = log_w.exp(), log_w.exp().mean(1).log()
    expected = {
        "test_nll": -scores.mean(),
        "test_nll_se": scores.std() / math.sqrt(13),
        "bits_per_dim": -scores.mean() / 784 / math.log(2),
        "reconstruction_nll": -log_likelihood.mean(),
        "kl": (log_likelihood - log_w).mean(),
        "effective_sample_size": (1 / (w / w.sum(1, keepdim=True)).square().sum(1)).mean(),
    }
    assert {key: results[key] for key in expected} == pytest.approx(
        {k: v.item() for k, v in expected.items()}, rel=1e-4
    )
    by_k = {str(k): -w.view(13, -1, k).mean(2).log().mean().item() for k in (1, 2, 5, 10, 20)}
    assert results["nll_by_k"] == pytest.approx(by_k, rel=1e-5)
    assert results["active_units_per_layer"] == [(z.var(0, correction=0) > 0.01).sum() for z in (first, second)]


def test_validation_divergence_is_reported(tiny, tiny_run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("iwae_dist.training.schedules.get_lr_factor", lambda _, fraction: 10 if fraction < 0.7 else -50)
    results = iwae_dist.train("reference", tiny | {"out": tmp_path})
    assert results["validation_diverged"] and "validation NLL diverged after epoch" in capsys.readouterr().out
    assert not read_results(tiny_run)["validation_diverged"]
