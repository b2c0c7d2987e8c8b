"""A trained model, through the commands, the Python methods and the manual's examples."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import DIGITS, call_cli, read_results
from PIL import Image

import iwae_dist
from iwae_dist import UserError

X = torch.tensor(DIGITS[90:103] > 127).float()[:, None]


def test_the_model_file_alone_reproduces_the_test_nll(tiny_run, tmp_path, capsys):
    shutil.copy(tiny_run / "model.safetensors", tmp_path / "alone.safetensors")
    call_cli("evaluate", tmp_path / "alone.safetensors", "--eval.k=20", "--train.precision=fp32", "--json")
    assert json.loads(capsys.readouterr().out)["test_nll"] == pytest.approx(
        read_results(tiny_run)["test_nll"], abs=1e-4
    )


def test_scores_are_in_input_order_and_equal_the_python_call(tiny_run, tmp_path):
    np.save(tmp_path / "x.npy", X)
    options = ["--data.path", tmp_path / "x.npy", "--eval.k=30", "--train.precision=fp32"]
    call_cli("evaluate", tiny_run, *options, "--scores", tmp_path / "s.csv")
    table = np.genfromtxt(tmp_path / "s.csv", delimiter=",", names=True, usecols=(0, 1))
    assert table["index"].tolist() == list(range(13))
    np.testing.assert_allclose(
        table["log_likelihood"], iwae_dist.load(tiny_run).log_likelihood(X, 30, seed=0), atol=1e-3
    )


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("sample", (5, 1, 28, 28)),
        ("reconstruct", (5, 1, 28, 28)),
        ("interpolate", (5, 12, 1, 28, 28)),
        ("impute", (5, 28, 28)),
        ("encode", (5, 4)),
    ],
)
def test_commands_write_repeatable_arrays_and_images(name, shape, tiny_run, tmp_path):
    for out in ("a.npy", "b.npy"):
        call_cli(name, tiny_run, "--n=5", "--out", tmp_path / out)
    assert np.load(tmp_path / "a.npy").shape == shape
    assert np.array_equal(np.load(tmp_path / "a.npy"), np.load(tmp_path / "b.npy"))
    if name != "encode":
        call_cli(name, tiny_run, "--out", tmp_path / "new/a.png")
        assert np.asarray(Image.open(tmp_path / "new/a.png")).std() > 5
    with pytest.raises(UserError, match=r"must end in \.npy"):
        call_cli(name, tiny_run, "--out", tiny_run / "model.safetensors")


def test_data_that_is_not_images_gives_arrays(tiny, tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(50, 9, (100, 16)))
    options = {"data.path": tmp_path / "x.npy", "data.test_path": None, "model.likelihood": "gaussian"}
    iwae_dist.train("reference", tiny | options | {"out": tmp_path / "run"})
    call_cli("impute", tmp_path / "run", "--out", tmp_path / "filled.npy")
    assert np.load(tmp_path / "filled.npy").shape == (read_results(tmp_path / "run")["test_examples"], 16)
    with pytest.raises(UserError, match=r"must end in \.npy here"):
        call_cli("sample", tmp_path / "run", "--out", tmp_path / "a.png")
    np.save(tmp_path / "x.npy", np.random.default_rng(1).normal(50, 9, (100, 16)))
    with pytest.raises(UserError, match="has changed since training"):
        call_cli("evaluate", tmp_path / "run")


def test_an_input_is_never_overwritten(tiny, tiny_run, tmp_path):
    np.save(mine := tmp_path / "x.npy", X)
    for args in [("encode", "--data.path", mine, "--out", mine), ("sample", "--out", tiny["data.path"])]:
        with pytest.raises(UserError, match="would overwrite an input"):
            call_cli(args[0], tiny_run, *args[1:])


def test_impute_never_reads_hidden_pixels(tiny_run, tmp_path):
    hidden = np.random.default_rng(0).random((28, 28)) < 0.3
    np.save(tmp_path / "mask.npy", hidden)
    for name, x in [("a", X), ("b", X.where(torch.tensor(~hidden), 1 - X))]:
        np.save(tmp_path / "x.npy", x)
        options = ["--data.path", tmp_path / "x.npy", "--mask", tmp_path / "mask.npy"]
        call_cli("impute", tiny_run, *options, "--out", tmp_path / f"{name}.npy")
    filled = np.load(tmp_path / "a.npy")
    assert np.array_equal(filled, np.load(tmp_path / "b.npy"))
    assert np.array_equal(filled[..., ~hidden], X.numpy()[..., ~hidden]) and filled[..., hidden].min() > 0


def test_methods_take_flat_or_shaped_examples_and_refuse_others(tiny_run):
    state = torch.get_rng_state()
    model = iwae_dist.load(tiny_run)
    assert model.sample(3, seed=1).equal(model.sample(3, seed=1)) and torch.get_rng_state().equal(state)
    assert model.encode(X).mean.equal(model.encode(X.flatten(1)).mean)
    ends = model.interpolate(X[:2], X[2:4], steps=3)[:, ::2].transpose(0, 1).reshape(4, 784)
    torch.testing.assert_close(ends, model.decode(model.encode(X[:4]).mean).mean)
    for x, cause in [(X / 2, "no likelihood"), (X - 3, "from -3 to -2"), (X / X, "NaN"), (X[..., :5], "takes")]:
        with pytest.raises(UserError, match=cause):
            model.log_likelihood(x, k=2)
