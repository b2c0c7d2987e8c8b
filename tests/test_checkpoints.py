"""The file format, and the rules of a run directory."""

import os
import shutil
import stat

import numpy as np
import oracle
import pytest
import torch
from helpers import DIGITS, ROOT, assert_same_run, read_history, take_snapshot
from safetensors.torch import save_file

import iwae_dist
from iwae_dist import UserError, rng
from iwae_dist.checkpointing.checkpoint import read_checkpoint, write_checkpoint


@pytest.fixture
def unfinished(tiny, tmp_path):
    """A run that has lost its results, with several checkpoints."""
    options = tiny | {"out": tmp_path / "run", "checkpoint.every_seconds": 0}
    iwae_dist.train("reference", options)
    (tmp_path / "run/results.json").unlink()
    return options


def flip_bit(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


def test_format_1_opens_and_continues(tmp_path):
    """The files under tests/format-1 are never made again: every release must read them."""
    shutil.copytree(ROOT / "tests/format-1", tmp_path, dirs_exist_ok=True)
    x = torch.tensor(np.load(tmp_path / "x.npy"))[:2].float()
    log_w = oracle.log_weights(
        iwae_dist.load(tmp_path / "run").double(),
        x.double(),
        rng.sample_normal(rng.split_keys(rng.derive_keys(torch.arange(2), 0, "evaluation"), 100), 3).double(),
    )
    assert log_w.exp().mean(1).log().tolist() == pytest.approx([-4.44611, -3.44567], abs=1e-4)
    results = iwae_dist.train(tmp_path / "run/config.yaml", {"out": tmp_path / "run", "data.path": tmp_path / "x.npy"})
    assert [row["epoch"] for row in read_history(tmp_path / "run")] == [1, 2, 3]
    assert results["test_nll"] == pytest.approx(3.5406, abs=1e-3)


def test_any_flipped_bit_or_truncation_is_refused(tmp_path):
    content, path = (ROOT / "tests/format-1/run/model.safetensors").read_bytes(), tmp_path / "bad.safetensors"
    damaged = [flip_bit(content, at) for at in range(0, len(content), 7)] + [content[:n] for n in (0, 5, 100, -1)]
    for variant in damaged:
        path.write_bytes(variant)
        with pytest.raises(UserError, match=r"bad\.safetensors"):
            iwae_dist.load(path)


def test_foreign_files_are_named(tmp_path):
    torch.save({"w": torch.zeros(1)}, tmp_path / "model.pt")
    save_file({"w": torch.zeros(1)}, tmp_path / "foreign.safetensors")
    save_file({"w": torch.zeros(1)}, tmp_path / "newer.safetensors", {"iwae_dist_format": "3"})
    causes = {
        "model.pt": "pickles",
        "foreign.safetensors": "not an iwae_dist",
        "newer.safetensors": "upgrade",
        "": "No such",
    }
    for name, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            iwae_dist.load(tmp_path / name)


@pytest.mark.parametrize(
    "damage", [lambda content: content[:-100], lambda content: flip_bit(content, len(content) - 9)]
)
def test_damaged_checkpoint_falls_back_to_the_previous_one(damage, unfinished, tiny_run, capsys):
    paths = sorted(unfinished["out"].glob("checkpoints/*"))
    assert len(paths) == 3
    paths[-1].write_bytes(damage(paths[-1].read_bytes()))
    iwae_dist.train("reference", unfinished)
    assert f"{paths[-1]} is" in (warning := capsys.readouterr().err) and paths[-2].name in warning
    assert_same_run(unfinished["out"], tiny_run)


def test_nothing_is_overwritten_if_every_checkpoint_is_damaged(unfinished):
    for path in unfinished["out"].glob("checkpoints/*"):
        path.write_bytes(b"")
    model = (unfinished["out"] / "model.safetensors").read_bytes()
    with pytest.raises(UserError, match="no earlier one"):
        iwae_dist.train("reference", unfinished)
    assert (unfinished["out"] / "model.safetensors").read_bytes() == model


def test_a_finished_run_changes_nothing(tiny, tiny_run, capsys):
    before = take_snapshot(tiny_run)
    assert iwae_dist.train("reference", tiny | {"out": tiny_run})["epochs"] == 4
    assert "is finished" in capsys.readouterr().out and take_snapshot(tiny_run) == before


def test_other_settings_or_data_are_refused_but_data_may_move(unfinished, tiny_run, tmp_path):
    before = take_snapshot(unfinished["out"])
    with pytest.raises(UserError, match=r"seed was 0, is 1; objective\.k was 3, is 4"):
        iwae_dist.train("reference", unfinished | {"seed": 1, "objective.k": 4})
    np.save(tmp_path / "moved.npy", DIGITS[1:91])
    with pytest.raises(UserError, match=r"data\.path"):
        iwae_dist.train("reference", unfinished | {"data.path": tmp_path / "moved.npy"})
    assert take_snapshot(unfinished["out"]) == before
    np.save(tmp_path / "moved.npy", DIGITS[:90] / 255)
    iwae_dist.train("reference", unfinished | {"data.path": tmp_path / "moved.npy", "notes": "moved"})
    assert_same_run(unfinished["out"], tiny_run)


def test_foreign_files_are_never_overwritten(tiny, tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(UserError, match=r"already holds model\.safetensors"):
        iwae_dist.train("reference", tiny | {"out": tmp_path})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_init_starts_a_new_run_from_the_weights(tiny, tiny_run, tmp_path):
    options = tiny | {"init": tiny_run, "optimizer.lr": 0, "train.epochs": 1, "seed": 3, "out": tmp_path / "run"}
    with pytest.raises(UserError, match=r"model\.latents is \(5,\), but --init .* has \(4,\)"):
        iwae_dist.train("reference", options | {"model.latents": 5})
    iwae_dist.train("reference", options)
    torch.testing.assert_close(iwae_dist.load(tmp_path / "run").state_dict(), iwae_dist.load(tiny_run).state_dict())


def test_files_respect_the_umask(tiny_run, tmp_path):
    previous = os.umask(0o002)
    try:
        write_checkpoint(tmp_path / "copy", read_checkpoint(tiny_run / "model.safetensors"))
    finally:
        os.umask(previous)
    assert stat.S_IMODE((tmp_path / "copy").stat().st_mode) == 0o664


def test_run_of_a_retuned_preset_resumes_from_its_own_config(tiny, tmp_path):
    options = {key: value for key, value in tiny.items() if key != "train.epochs"} | {"out": tmp_path}
    results = iwae_dist.train("mnist", options | {"model.covariance": "diagonal", "train.epochs": 1})
    with pytest.raises(UserError, match=r"model\.covariance was diagonal.*resume it with --config \S+config\.yaml"):
        iwae_dist.train("mnist", options)
    assert iwae_dist.train(tmp_path / "config.yaml") == results
