"""The user's own values: the inferred schema, and every later use of it."""

import numpy as np
import pytest
import torch
from helpers import DIGITS, call_cli, evaluate_json, read_table, save_array, train_tiny
from safetensors import safe_open

import iwae_dist
from iwae_dist import UserError
from iwae_dist.data.schema import infer_schema
from iwae_dist.data.source import Source

NORMAL = np.random.default_rng(0).normal(size=(300, 4))
COLOUR = np.random.default_rng(0).integers(0, 256, (60, 5, 6, 3), np.uint8)


@pytest.fixture(scope="module")
def normal_run(tmp_path_factory):
    train_tiny(out := tmp_path_factory.mktemp("normal") / "run", NORMAL, model__activation="silu", optimizer__lr=0.01)
    return out


@pytest.mark.parametrize(
    ("array", "shape_option", "likelihood", "shape"),
    [
        (DIGITS[:9], None, "logistic", (1, 28, 28)),
        (DIGITS[:9].reshape(9, -1), (784,), "gaussian", (784,)),
        (DIGITS[:9].reshape(9, -1) > 99, None, "bernoulli", (1, 28, 28)),
        (DIGITS[:9].reshape(9, -1)[:, :560], (1, 28, 20), "logistic", (1, 28, 20)),
        (np.random.default_rng(0).random((9, 64)), None, "gaussian", (64,)),
        (np.random.default_rng(0).random((9, 100)) * 1e-6, None, "gaussian", (100,)),
        (np.random.default_rng(0).random((9, 64)), (1, 8, 8), "gaussian", (1, 8, 8)),
        (np.arange(54, dtype=np.uint8).reshape(9, 6), None, "gaussian", (6,)),
        (COLOUR, None, "logistic", (3, 5, 6)),
    ],
)
def test_inferred_likelihood_and_shape(array, shape_option, likelihood, shape):
    schema = infer_schema(Source("x", array), "auto", "auto", shape_option)
    assert (schema.likelihood, schema.shape, schema.binarize) == (likelihood, shape, "none")


def test_same_numbers_give_the_same_result_in_any_dtype(tmp_path, capsys):
    counts = np.random.default_rng(0).poisson(5, (200, 6))
    results = [
        train_tiny(tmp_path / dtype, counts.astype(dtype))["test_nll"] for dtype in ("uint8", "int64", "float16")
    ]
    results.append(evaluate_json(capsys, tmp_path / "int64", "--data.path", tmp_path / "uint8.npy")["test_nll"])
    assert results == pytest.approx([results[0]] * 4, abs=1e-5)


def test_nll_follows_a_change_of_units_exactly(tmp_path):
    scale, shift = np.array([1e-9, 1, 1e3, 1e-4]), np.array([0, 0.5, 1.7e9, 0.5])
    nll = []
    for name, x in [("plain", NORMAL), ("scaled", NORMAL * scale + shift)]:
        paths = {
            f"data__{split}_path": save_array(tmp_path / f"{name}-{split}.npy", rows)
            for split, rows in [("validation", x[200:250]), ("test", x[250:])]
        }
        nll.append(train_tiny(tmp_path / name, x[:200], eval__k=5000, **paths)["test_nll"])
    assert nll[1] == pytest.approx(nll[0] + np.log(scale).sum(), abs=0.05)
    model = iwae_dist.load(tmp_path / "scaled")
    assert model.log_likelihood(x[250:], seed=0).mean().item() == pytest.approx(-nll[1], abs=1e-3)
    standardized = (model.sample(500, seed=0).numpy() - shift) / scale
    assert abs(standardized.mean(0)).max() < 0.5 and len(np.unique(standardized[:, 2])) == 500
    distribution = model.decode(torch.zeros(4))
    expected = torch.distributions.Normal(distribution.mean, distribution.stddev).log_prob(torch.tensor(x[0])).sum()
    assert distribution.log_prob(torch.tensor(x[0])).item() == pytest.approx(expected.item(), abs=1e-3)


def test_score_depends_on_neither_row_index_nor_batch(tiny_run, tmp_path, capsys):
    path = save_array(tmp_path / "x.npy", DIGITS[[500, 501, 500, 502, 500]])
    evaluate_json(capsys, tiny_run, "--data.path", path, "--scores", tmp_path / "s.csv")
    scores = [float(row["log_likelihood"]) for row in read_table(tmp_path / "s.csv")]
    alone = evaluate_json(capsys, tiny_run, "--data.path", save_array(path, DIGITS[[500]]))
    assert scores[::2] == pytest.approx([-alone["test_nll"]] * 3, abs=1e-3) and scores[1] != scores[0]


@pytest.mark.parametrize("split", ["train", "validation", "test"])
def test_one_outlier_leaves_every_score_finite_and_the_model_intact(split, normal_run, tmp_path, capsys):
    arrays = {"train": NORMAL[:200].copy(), "validation": NORMAL[200:250].copy(), "test": NORMAL[250:].copy()}
    arrays[split][2, 0] = 9999
    np.savez(tmp_path / "x.npz", **arrays)
    results = train_tiny(tmp_path / "run", tmp_path / "x.npz", model__activation="silu", optimizer__lr=0.01)
    assert np.isfinite(results["test_nll"]) and f"1 {split} rows, such as row 2" in capsys.readouterr().out
    actual, expected = (
        iwae_dist.load(run).log_likelihood(NORMAL[260:], 100, seed=0).mean() for run in (tmp_path / "run", normal_run)
    )
    assert actual > expected - 1


@pytest.mark.parametrize("command", ["encode", "reconstruct", "interpolate", "impute"])
def test_far_row_gives_a_finite_output_or_is_named(command, normal_run, tmp_path):
    x = NORMAL[:4] + 0.1
    x[3] = -2e4
    call_cli(command, normal_run, "--data.path", save_array(tmp_path / "x.npy", x), "--out", tmp_path / "a.npy")
    assert np.isfinite(np.load(tmp_path / "a.npy")).all()
    x[3] = 1e30
    if command != "interpolate":  # which reads the encoder alone
        with pytest.raises(UserError, match="row 3 of"):
            call_cli(command, normal_run, "--data.path", save_array(tmp_path / "x.npy", x), "--out", tmp_path / "b.npy")
        assert not (tmp_path / "b.npy").exists()


def test_impute_returns_every_row_and_accepts_nan_under_the_mask(normal_run, tmp_path):
    x, mask = NORMAL[:100] + 0.1, np.random.default_rng(1).random((100, 4)) < 0.3
    gaps = save_array(tmp_path / "x.npy", np.where(mask, np.nan, x))
    call_cli(
        "impute",
        normal_run,
        "--data.path",
        gaps,
        "--mask",
        save_array(tmp_path / "m.npy", mask),
        "--out",
        tmp_path / "a.npy",
    )
    imputed = np.load(tmp_path / "a.npy")
    assert np.isfinite(imputed).all() and np.array_equal(imputed[~mask], x[~mask])
    np.testing.assert_allclose(iwae_dist.load(normal_run).impute(np.load(gaps), mask, seed=0), imputed, atol=1e-4)
    call_cli("impute", normal_run, "--data.path", gaps, "--out", tmp_path / "default.npy")
    assert np.array_equal(np.load(tmp_path / "default.npy"), imputed)
    with pytest.raises(UserError, match="holds NaN outside --mask"):
        call_cli("impute", normal_run, "--data.path", gaps, "--mask=left", "--out", tmp_path / "a.npy")


def test_masks_flat_examples_and_outputs_follow_the_training_layout(tmp_path, capsys):
    train_tiny(tmp_path / "run", COLOUR)
    x, mask = 255 - COLOUR[:7], np.random.default_rng(0).random(COLOUR.shape[1:]) < 0.5
    layouts = [x, x.reshape(7, -1), x.transpose(0, 3, 1, 2), x * np.float32(1 / 255)]
    nll = [
        evaluate_json(capsys, tmp_path / "run", "--data.path", save_array(tmp_path / "x.npy", layout))["test_nll"]
        for layout in layouts
    ]
    model = iwae_dist.load(tmp_path / "run")
    nll += [-model.log_likelihood(layout, 20, seed=0).mean().item() for layout in layouts]
    assert nll == pytest.approx([nll[0]] * 8, abs=1e-3)

    options = "--data.path", save_array(tmp_path / "x.npy", x), "--mask", save_array(tmp_path / "m.npy", mask)
    call_cli("impute", tmp_path / "run", *options, "--out", tmp_path / "a.npy")
    imputed = np.load(tmp_path / "a.npy")
    assert np.array_equal(imputed[:, ~mask], x[:, ~mask]) and (imputed[:, mask] != x[:, mask]).all()
    assert model.sample(2).shape == (2, 5, 6, 3) and model.reconstruct(x).shape == x.shape
    ends = model.interpolate(x[:1], x[1:2], steps=2)[0].flatten(1)
    torch.testing.assert_close(ends, model.decode(model.encode(x[:2]).mean).mean)


def test_model_of_bits_refuses_grey_files_unless_told_how_to_binarize(tmp_path, capsys):
    train_tiny(tmp_path / "run", DIGITS[:60] > 127)
    grey, bits = (
        save_array(tmp_path / "grey.npy", DIGITS[60:70]),
        save_array(tmp_path / "bits.npy", DIGITS[60:70] > 127),
    )
    with pytest.raises(UserError, match="holds grey values"):
        evaluate_json(capsys, tmp_path / "run", "--data.path", grey)
    binarized = evaluate_json(capsys, tmp_path / "run", "--data.path", grey, "--data.binarize=threshold")
    assert binarized["test_nll"] == evaluate_json(capsys, tmp_path / "run", "--data.path", bits)["test_nll"]


def test_constant_dimensions_stand_beside_bits_per_dim(tmp_path, capsys):
    results = train_tiny(tmp_path / "run", np.pad(COLOUR[..., 0], [(0, 0), (1, 1), (1, 1)]))
    assert results["constant_dimensions"] == 26 and "bits/dim, 26 constant dimensions" in capsys.readouterr().out


def test_model_too_large_for_memory_is_refused_before_it_is_built(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (4, 1024, 1024), np.uint8)
    with pytest.raises(UserError, match=r"shape \(1, 1024, 1024\) give a model of .* parameters"):
        train_tiny(tmp_path / "run", images, model__widths=16384)


def test_home_directory_is_a_tilde_in_options_and_in_the_model_file(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    save_array(tmp_path / "x.npy", NORMAL)
    options = {"data.path": "~/x.npy", "train.epochs": 1, "eval.k": 2, "wandb.mode": "disabled"}
    iwae_dist.train("reference", options | {"out": "~/parent"})
    iwae_dist.train("reference", options | {"out": tmp_path / "run", "init": tmp_path / "parent"})
    with safe_open(tmp_path / "run/model.safetensors", "pt") as file:
        assert str(tmp_path) not in file.metadata()["header"] and "~/x.npy" in file.metadata()["header"]
    evaluate_json(capsys, "~/run", "--scores=~/s.csv")
    call_cli("sample", "~/run", "--out=~/a.npy")
    call_cli("report", "~/run", "--out=~/a.html")
    assert all((tmp_path / name).exists() for name in ("s.csv", "a.npy", "a.html"))


def test_sample_streams_blocks_of_distinct_rows(normal_run, tmp_path, monkeypatch):
    monkeypatch.setattr("iwae_dist.cli.command.CHUNK_VALUES", 40)
    call_cli("sample", normal_run, "--n=35", "--out", tmp_path / "a.npy")
    assert len(np.unique(np.load(tmp_path / "a.npy"), axis=0)) == 35
