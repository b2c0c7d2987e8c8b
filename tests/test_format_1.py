"""Runs that the first release stopped in mid-training. The files under tests/format-1 are never regenerated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import ROOT, evaluate_json, read_history, read_table, save_array

import iwae_dist
from iwae_dist.config import flatten

EXPECTED = json.loads((ROOT / "tests/format-1/expected.json").read_text())


@pytest.fixture
def fixtures(tmp_path):
    return shutil.copytree(ROOT / "tests/format-1", tmp_path / "format-1")


def get_data_options(run_directory):
    """The stored data paths, moved to the copy."""
    data = yaml.safe_load((run_directory / "config.yaml").read_text())["data"]
    return {f"data.{key}": run_directory.parent / Path(data[key]).name for key in ("path", "test_path") if data[key]}


@pytest.mark.parametrize("name", EXPECTED)
def test_resume_reproduces_the_first_release(name, fixtures, capsys):
    run_directory, expected = fixtures / name, EXPECTED[name]
    results = iwae_dist.train(run_directory / "config.yaml", get_data_options(run_directory) | {"out": run_directory})
    assert "continuing from step 7" in capsys.readouterr().out
    assert results["test_examples"] == expected["test_examples"]
    assert results["test_nll"] == pytest.approx(expected["resumed_test_nll"], rel=1e-4)
    curve = [row["validation_nll"] for row in read_history(run_directory)]
    assert curve == pytest.approx(expected["validation_nll"], rel=1e-4)
    assert evaluate_json(capsys, run_directory)["test_nll"] == pytest.approx(expected["resumed_test_nll"], rel=1e-4)


@pytest.mark.parametrize("name", [name for name in EXPECTED if name != "npz"])
def test_stored_model_scores_its_own_test_rows_as_it_did(name, fixtures, capsys):
    *_, path = get_data_options(fixtures / name).values()
    results = evaluate_json(capsys, fixtures / name, "--data.path", path)
    assert results["test_nll"] == pytest.approx(EXPECTED[name]["stopped_test_nll"], rel=1e-4)
    assert results["is_held_out"]


def test_original_command_resumes_although_the_default_likelihood_has_changed(fixtures):
    stored = flatten(yaml.safe_load((fixtures / "grey/config.yaml").read_text()))
    defaults = flatten(iwae_dist.Config().to_dict()) | {"model.likelihood": "bernoulli", "data.binarize": "dynamic"}
    options = {key: value for key, value in stored.items() if value != defaults[key]}
    results = iwae_dist.train("reference", options | get_data_options(fixtures / "grey") | {"out": fixtures / "grey"})
    assert results["test_nll"] == pytest.approx(EXPECTED["grey"]["resumed_test_nll"], rel=1e-4)


@pytest.mark.parametrize(("name", "file"), [("gaussian-bytes", "grey.npy"), ("gaussian-counts", "counts.npy")])
def test_other_files_score_alike_in_any_dtype_and_order(name, file, fixtures, capsys, tmp_path):
    rows = np.load(fixtures / file)[:6] // 2
    scores = []
    for array in (rows.astype(np.uint8), rows.astype(np.int64), rows.astype(np.float32)[::-1]):
        evaluate_json(
            capsys,
            fixtures / name,
            "--data.path",
            save_array(tmp_path / "x.npy", array),
            "--scores",
            tmp_path / "s.csv",
        )
        scores.append(sorted(float(row["log_likelihood"]) for row in read_table(tmp_path / "s.csv")))
    assert scores[0] == pytest.approx(scores[1]) == scores[2]
    assert -np.mean(scores[0]) < 2 * EXPECTED[name]["stopped_test_nll"]  # so it is at the scale of training


def test_init_on_the_parents_data_keeps_the_parents_split(fixtures, capsys):
    options = {"init": fixtures / "muon", "data.path": fixtures / "bits.npy", "optimizer.lr": 0, "train.epochs": 1}
    options |= {"eval.k": 20, "train.precision": "fp32", "wandb.mode": "disabled", "out": fixtures / "child"}
    results = iwae_dist.train("reference", options)
    assert results["is_held_out"] and results["test_nll"] == pytest.approx(
        EXPECTED["muon"]["stopped_test_nll"], rel=1e-4
    )
