"""The scripts under examples/."""

import runpy

import pytest
from helpers import ROOT, read_history


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    def run_script(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", [name, *arguments])
        return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")

    return run_script


def test_convolutional_model_learns(run_example):
    run_example("convolutional_model.py", "train.epochs=1", "eval.k=2", "eval.validation_k=1", "wandb.mode=disabled")
    assert read_history("runs/convolutional")[0]["validation_nll"] < 250  # untrained, it is about 550


def test_laplace_prior_beats_a_gaussian(run_example):
    names = run_example("prior_and_bound.py", "eval.k=500", "train.precision=fp32", "wandb.mode=disabled")
    assert names["results"]["test_nll"] < names["baseline"]


def test_pythae_agrees_within_sampling_error(run_example):
    difference = run_example("pythae_model.py")["difference"]
    standard_error = difference.std() / len(difference) ** 0.5
    assert abs(difference.mean()) < 3 * standard_error < 0.4


def test_snr_falls_with_iwae_and_rises_with_dreg(run_example, tmp_path, capsys):
    run_example("gradient_snr.py")
    iwae, dreg = (list(map(float, line.split()[1:])) for line in capsys.readouterr().out.splitlines())
    assert iwae[-1] < iwae[0] / 3 and dreg[-1] > 2 * dreg[0] and (tmp_path / "gradient-snr.png").exists()
