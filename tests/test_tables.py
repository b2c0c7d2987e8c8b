"""The mixed likelihood against scipy, and tables through training, the commands and scikit-learn."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import VARIANTS, assert_same_run, call_cli, read_results, read_table, to_flags
from processes import run_cli
from scipy import stats
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

import iwae_dist
from iwae_dist.api.model import Model
from iwae_dist.config import ModelConfig
from iwae_dist.data.columns import Column
from iwae_dist.data.schema import Schema
from iwae_dist.model.builder import build_components

SHORT = {"train.epochs": 3, "model.widths": 8, "eval.k": 20, "eval.validation_k": 4, "wandb.mode": "disabled"}
COLUMNS = (
    Column("real", "real"),
    Column("category", "categorical", ("a", "b", "c")),
    Column("amount", "nonnegative"),
    Column("integer", "integer", decimals=0),
    Column("count", "nonnegative", decimals=0),
    Column("grade", "integer", (1.0, 2.0, 5.0), 0, 1, 5),
)
LOCATION, SCALE = torch.tensor([[3, 0, 0, 10, 0, 0], [2, 1, 0.5, 4, 3, 1]], dtype=torch.float64)
SCHEMA = Schema("table", (6,), location=LOCATION, scale=SCALE, columns=COLUMNS, is_named=True)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Model(build_components(ModelConfig(latents=(2,), widths=(8,), likelihood="mixed"), SCHEMA), SCHEMA)


def make_frame(count=400, seed=0):
    """The complete table, and one with a fifth of the modelled cells missing."""
    generator = np.random.default_rng(seed)
    group, z = generator.integers(0, 3, count), generator.normal(size=count)
    frame = pd.DataFrame(
        {
            "group": np.array(["low", "middle", "high"])[group],
            "x": (5 * group + 0.5 * z).round(2),
            "y": (z + 0.1 * generator.normal(size=count)).round(3),
            "rain": z.clip(0).round(2),
            "grade": pd.array((z + 3).round().clip(1, 5), "Int64"),
        }
    )
    incomplete = frame.mask(generator.random(frame.shape) < 0.2)
    return [table.assign(name=[f"row {index}" for index in range(count)]) for table in (frame, incomplete)]


@pytest.fixture(scope="module")
def table_path(tmp_path_factory):
    make_frame()[1].to_csv(path := tmp_path_factory.mktemp("table") / "table.csv", index=False)
    return path


@pytest.fixture(scope="module")
def table_run(table_path):
    options = ["--train.epochs=60", "--eval.k=200", "--wandb.mode=disabled"]
    call_cli("train", "--data.path", table_path, *options, "--out", table_path.parent / "run")
    return table_path.parent / "run"


@torch.no_grad()
def test_each_column_has_scipys_probabilities_and_its_samples_follow_them(model):
    values = model.predict(torch.tensor([0.5, -1.0]))
    loc, scale, zero_logit, _ = values.parameters
    samples = SCHEMA.unstandardize(values.sample((40_000,))).numpy()
    means = values.statistics[:4] * SCALE[[0, 2, 3, 4]] + LOCATION[[0, 2, 3, 4]]
    for position, index in enumerate([0, 2, 3, 4]):
        logistic = stats.logistic(LOCATION[index] + SCALE[index] * loc[position], SCALE[index] * scale[position])
        step = 1 if COLUMNS[index].decimals == 0 else 1 / 256
        grid = np.arange(0 if index in (2, 4) else -100, 100, step)
        mass = logistic.cdf(grid + step / 2) - logistic.cdf(grid - step / 2)
        if index in (2, 4):
            zero_mass = zero_logit[position].sigmoid().item()
            mass = np.r_[zero_mass, mass[1:] * (1 - zero_mass) / logistic.sf(step / 2)]
        x = SCHEMA.standardize(torch.tensor(grid)[:, None].expand(-1, 6)).float()
        x[:, [1, 5]] = 0
        actual = values.log_prob(x)[:, index].exp().numpy() * np.where((grid == 0) & (index == 2), 1, step)
        np.testing.assert_allclose(actual, mass, rtol=5e-3, atol=1e-7)
        assert actual.sum() == pytest.approx(1, abs=3e-3) and means[position] == pytest.approx(mass @ grid, rel=0.01)
        assert np.abs(np.searchsorted(np.sort(samples[:, index]), grid, "right") / 40_000 - mass.cumsum()).max() < 0.012
    for index, outputs in [(1, [0, 1, 2]), (5, [1, 2, 5])]:
        probabilities = values.log_prob(torch.arange(3.0)[:, None].expand(3, 6))[:, index].exp()
        frequencies = [(samples[:, index] == output).mean() for output in outputs]
        assert probabilities.sum() == pytest.approx(1) and frequencies == pytest.approx(
            probabilities.tolist(), abs=0.01
        )


def test_missing_cell_is_summed_out_and_imputed_by_bayes_rule(model):
    with torch.no_grad():
        list(model.decoders[0].parameters())[-2].mul_(5)  # so that the columns depend on each other
    frame = pd.DataFrame({"real": 2.5, "category": "b", "amount": 0.0, "integer": 12, "count": 2, "grade": [1, 2, 5]})
    incomplete = frame[:1].assign(grade=np.nan)
    joint, marginal = (model.log_likelihood(table, 40_000, seed=0) for table in (frame, incomplete))
    assert joint.logsumexp(0).item() == pytest.approx(marginal.item(), abs=0.03)
    draws = model.impute(pd.concat([incomplete] * 2000), k=200, seed=0, num_imputations=1)[0]["grade"]
    assert [(draws == grade).mean() for grade in (1, 2, 5)] == pytest.approx(joint.softmax(0).tolist(), abs=0.04)


def test_impute_command_fills_the_missing_cells_alone_and_beats_the_mean(table_run, table_path, tmp_path):
    call_cli("impute", table_run, "--out", tmp_path / "imputed.csv")
    for before, after in zip(read_table(table_path), read_table(tmp_path / "imputed.csv"), strict=True):
        assert list(after) == list(before) and all(
            after[key] == cell if cell else after[key] for key, cell in before.items()
        )
    (complete, incomplete), imputed = make_frame(), pd.read_csv(tmp_path / "imputed.csv")
    assert imputed["grade"].dtype == int and imputed["grade"].between(1, 5).all() and imputed["rain"].min() == 0
    assert (imputed["group"] == complete["group"])[incomplete["group"].isna()].mean() > 0.75
    for name in ("x", "y"):
        assert ((imputed[name] - complete[name])[incomplete[name].isna()] ** 2).mean() < 0.35 * complete[name].var()


def test_commands_write_tables_and_scores(table_run, table_path, tmp_path):
    call_cli("impute", table_run, "--num_imputations=2", "--out", tmp_path / "draw.csv")
    first, second = (pd.read_csv(tmp_path / f"draw-{index}.csv") for index in (1, 2))
    is_missing = pd.read_csv(table_path).isna()
    assert (first == second).to_numpy()[~is_missing].all() and (first["y"] != second["y"])[is_missing["y"]].mean() > 0.9

    call_cli("sample", table_run, "--n=300", "--out", tmp_path / "samples.csv")
    samples = pd.read_csv(tmp_path / "samples.csv")
    assert list(samples) == ["group", "x", "y", "rain", "grade"] and set(samples["grade"]) <= {1, 2, 3, 4, 5}
    assert samples["rain"].min() == 0 and 0.3 < (samples["rain"] == 0).mean() < 0.7
    assert (samples["x"].round(2) == samples["x"]).all()

    call_cli("evaluate", table_run, "--data.path", table_path, "--eval.k=20", "--scores", tmp_path / "scores.csv")
    expected = iwae_dist.load(table_run).log_likelihood(make_frame()[1], 20, seed=0)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "scores.csv")["log_likelihood"], expected, atol=1e-3)


@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "conv"])
def test_every_objective_trains_on_a_table(name, tmp_path):
    options = {key: value for key, value in VARIANTS[name].items() if key.startswith("objective.")}
    iwae_dist.train(SHORT | options | {"out": tmp_path}, train_data=make_frame()[1])
    results = read_results(tmp_path)
    assert results["likelihood"] == "mixed" and results["skipped_steps"] == 0 and results["test_nll"] < 8


def test_two_ranks_with_a_resume_equal_one(table_path, tmp_path):
    options = SHORT | {"data.path": table_path, "optimizer.name": "adam", "optimizer.lr": 1e-3}
    iwae_dist.train(options | {"out": tmp_path / "one"})
    args = ["train", *to_flags(options), "--out", tmp_path / "two"]
    run_cli(args, exit_code=75, fault={"do": "signal", "signals": ["SIGTERM"], "step": 4})
    run_cli(args, ranks=2)
    assert_same_run(tmp_path / "two", tmp_path / "one", atol=1e-4)


def test_array_with_nan_is_a_table_and_a_complete_one_is_not(tmp_path):
    x = np.random.default_rng(0).normal(size=(100, 4))
    assert iwae_dist.train(SHORT | {"out": tmp_path / "a"}, train_data=x)["likelihood"] == "gaussian"
    assert iwae_dist.train("tabular", SHORT | {"out": tmp_path / "b"}, train_data=x)["likelihood"] == "mixed"
    x[::2, 1] = np.nan
    assert iwae_dist.train(SHORT | {"out": tmp_path / "c"}, train_data=x)["likelihood"] == "mixed"


def test_imputer_works_in_a_pipeline_without_files_or_output(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (complete, train), (new_complete, new) = make_frame(), make_frame(100, seed=1)
    features, new = ["y", "rain", "grade"], new.set_axis(range(500, 600))
    pipeline = make_pipeline(iwae_dist.IWAEImputer({"train.epochs": 30}), LinearRegression())
    pipeline.set_output(transform="pandas").fit(train[features], complete["y"])
    assert pickle.loads(pickle.dumps(pipeline)).score(new[features], new_complete["y"]) > 0.9
    imputed = pipeline[0].transform(new[features[::-1]])
    assert (
        imputed.index.equals(new.index) and imputed.dtypes.equals(new[features].dtypes) and imputed.notna().all().all()
    )
    assert not list(tmp_path.iterdir()) and capfd.readouterr() == ("", "")


def test_model_of_a_complete_table_imputes_new_rows():
    z = np.random.default_rng(0).normal(size=(700, 1))
    x = z + 0.05 * np.random.default_rng(1).normal(size=(700, 4))
    imputer = iwae_dist.IWAEImputer({"train.epochs": 40}).fit(x[:500])
    imputed = imputer.transform(np.where([True, False, False, False], x[500:], np.nan))
    assert ((imputed - x[500:])[:, 1:] ** 2).mean() < 0.1  # about 0.2 without random masking, and 1 for the mean
