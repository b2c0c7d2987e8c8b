"""No training row counts as a test row: splits, the training file in later commands, and fine-tuning."""

import shutil

import numpy as np
import pytest
import torch
from helpers import DIGITS, call_cli, evaluate_json, read_history, read_table, save_array, train_tiny
from PIL import Image

import iwae_dist
from iwae_dist import UserError

BITS = DIGITS[:400] > 127


def read_split_rows(run_directory, data):
    """Each split's distinct rows."""
    index_path = run_directory / "index.csv"
    call_cli(
        "encode", run_directory, "--split=all", "--k=1", "--out", run_directory / "z.npy", "--index_out", index_path
    )
    table = read_table(index_path)
    assert [int(row["source"]) for row in table] == list(range(len(data)))
    return {
        split: {data[int(row["source"])].tobytes() for row in table if row["split"] == split}
        for split in ("train", "validation", "test")
    }


def get_sizes(results):
    return [results[f"{split}_examples"] for split in ("train", "validation", "test")]


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    train_tiny(out := tmp_path_factory.mktemp("parent") / "run", BITS[:200], optimizer__lr=0.01)
    return out


@pytest.mark.parametrize(
    "names",
    [
        ("x_train", "x_valid", "x_test"),
        ("Train", "VAL", "Test"),
        ("trainX", "validX", "testX"),
        ("digits_train", "digits_dev", "digits_test"),
    ],
)
def test_npz_splits_are_used(names, tmp_path):
    np.savez(
        tmp_path / "x.npz", **dict(zip(names, (BITS[:50], BITS[50:57], BITS[57:70]), strict=True)), y_test=np.eye(13)
    )
    assert get_sizes(train_tiny(tmp_path / "run", tmp_path / "x.npz")) == [50, 7, 13]
    with pytest.raises(UserError, match=r"data\.validation has no effect"):
        train_tiny(tmp_path / "other", tmp_path / "x.npz", data__validation=3)


def test_directory_splits_and_validation_path_are_used(tmp_path):
    for index, image in enumerate(BITS[:30]):
        path = tmp_path / "data" / ("Train" if index < 20 else "TEST") / str(index % 2) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    validation_path = save_array(tmp_path / "v.npy", BITS[30:34])
    assert get_sizes(train_tiny(tmp_path / "run", tmp_path / "data", data__validation_path=validation_path)) == [
        20,
        4,
        10,
    ]
    Image.fromarray(BITS[0]).save(tmp_path / "data/stray.png")
    with pytest.raises(UserError, match=r"stray\.png is outside"):
        train_tiny(tmp_path / "other", tmp_path / "data")


@pytest.mark.parametrize("rows", [BITS[:100], np.random.default_rng(0).normal(size=(100, 4))], ids=["images", "reals"])
def test_duplicates_stay_on_one_side_in_any_order_and_seed(rows, tmp_path):
    data = np.random.default_rng(0).permutation(rows.repeat(3, 0))
    train_tiny(tmp_path / "a", data)
    train_tiny(tmp_path / "b", rows, seed=5)
    splits = read_split_rows(tmp_path / "a", data)
    assert sum(map(len, splits.values())) == 100 and all(splits.values())
    assert splits["test"] == read_split_rows(tmp_path / "b", rows)["test"]


def test_short_rows_of_bits_are_split_by_index(tmp_path):
    data = np.random.default_rng(0).random((500, 3)) < 0.5
    results = train_tiny(tmp_path / "run", data)
    assert get_sizes(results) == [405, 45, 50] and results["is_held_out"]
    assert len(read_split_rows(tmp_path / "run", data)["train"]) == 8


def test_test_rows_in_the_training_set_are_counted(tmp_path, capsys):
    results = train_tiny(
        tmp_path / "run",
        BITS[:50],
        data__validation_path=save_array(tmp_path / "v.npy", BITS[70:75]),
        data__test_path=save_array(tmp_path / "t.npy", BITS[45:60]),
    )
    assert results["test_rows_in_training"] == 5 and not results["is_held_out"]
    assert "not a held-out metric" in capsys.readouterr().out


def test_training_file_at_another_path_is_scored_on_its_held_out_rows(parent, tmp_path, capsys):
    own = evaluate_json(capsys, parent)
    for data in (BITS[:200].astype(np.float32), BITS[:200][::-1]):
        path = save_array(tmp_path / "moved.npy", data)
        results = evaluate_json(capsys, parent, "--data.path", path, "--scores", tmp_path / "s.csv")
        table = read_table(tmp_path / "s.csv")
        assert results["test_nll"] == pytest.approx(own["test_nll"]) and results["is_held_out"]
        assert results["excluded_examples"] == 200 - own["test_examples"]
        assert [row["source"] for row in table] == [row["index"] for row in table] == list(map(str, range(200)))
        expected = iwae_dist.load(parent).log_likelihood(data, 20, seed=0)
        np.testing.assert_allclose([float(row["log_likelihood"]) for row in table], expected, atol=1e-3)
    call_cli("evaluate", parent, "--data.path", path, "--eval.k=1")
    assert "covers its held-out rows alone" in capsys.readouterr().out
    for split in ("train", "all"):
        assert evaluate_json(capsys, parent, "--split", split)["is_held_out"] is False


def test_added_rows_leak_nothing_into_a_fine_tuned_run(parent, tmp_path):
    data = np.concatenate([BITS[200:300], BITS[:200]])
    results = train_tiny(tmp_path / "child", data, init=parent)
    assert results["is_held_out"] and results["parent"] == str(parent)
    before = read_split_rows(parent, BITS[:200])
    assert not read_split_rows(tmp_path / "child", data)["test"] & (before["train"] | before["validation"])


def test_overlap_with_the_parents_rows_is_not_called_held_out(parent, tmp_path):
    for name, test_rows, expected in [("seen", BITS[:20], False), ("new", BITS[300:320], True)]:
        test_path = save_array(tmp_path / f"{name}-test.npy", test_rows)
        assert (
            train_tiny(tmp_path / name, BITS[200:260], init=parent, data__test_path=test_path)["is_held_out"]
            == expected
        )
    grandchild = train_tiny(tmp_path / "grandchild", BITS[200:400], init=tmp_path / "new")
    assert not grandchild["is_held_out"]


def test_initial_weights_compete_for_best(parent, tmp_path):
    results = train_tiny(tmp_path / "child", BITS[:200], init=parent, optimizer__lr=3)
    assert results["best_epoch"] == 0 and results["validation_nll"] == min(
        row["validation_nll"] for row in read_history(parent)
    )
    torch.testing.assert_close(iwae_dist.load(tmp_path / "child").state_dict(), iwae_dist.load(parent).state_dict())


def test_init_keeps_architecture_location_and_scale_but_not_data_mean(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 3))
    train_tiny(tmp_path / "parent", x)
    options = {
        "init": tmp_path / "parent",
        "out": tmp_path / "child",
        "train.epochs": 1,
        "eval.k": 2,
        "wandb.mode": "disabled",
    }
    iwae_dist.train("mnist", options | {"data.path": save_array(tmp_path / "new.npy", x + 2)})
    parent, child = (iwae_dist.load(tmp_path / name) for name in ("parent", "child"))
    assert child.latent_sizes == (4,) and child.schema.location.equal(parent.schema.location)
    assert child.data_mean.tolist() == pytest.approx([2, 2, 2], abs=0.4)


def test_replaced_parent_is_refused_and_a_removed_one_is_not(parent, tmp_path):
    copy = shutil.copy(parent / "model.safetensors", tmp_path / "parent.safetensors")
    results = train_tiny(tmp_path / "child", BITS[:200], init=copy)
    shutil.copy(tmp_path / "child/model.safetensors", copy)
    with pytest.raises(UserError, match="the weights behind init differ"):
        train_tiny(tmp_path / "child", BITS[:200], init=copy)
    copy.unlink()
    assert train_tiny(tmp_path / "child", BITS[:200], init=copy) == results
    with pytest.raises(UserError, match=r"train\.epochs was 2, is 3.*--init"):
        train_tiny(tmp_path / "child", BITS[:200], init=copy, train__epochs=3)


def test_run_that_lost_its_checkpoints_starts_from_its_parent_again(parent, tmp_path):
    expected = train_tiny(tmp_path / "child", BITS[:200], init=parent)["test_nll"]
    shutil.rmtree(tmp_path / "child/checkpoints")
    (tmp_path / "child/results.json").unlink()
    assert train_tiny(tmp_path / "child", BITS[:200], init=parent)["test_nll"] == expected
