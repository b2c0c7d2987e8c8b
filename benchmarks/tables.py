"""Imputation beside its peers: `tables.py DIRECTORY [COMPARISON ...]`, with the UCI tables as CSV in DIRECTORY."""

import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from common import print_heading, print_row
from scipy.stats import multivariate_normal
from sklearn.ensemble import RandomForestRegressor
from sklearn.impute import IterativeImputer, SimpleImputer

from iwae_dist import IWAEImputer

NUMERIC_TABLES, MASK_SEEDS = ("banknote", "breast", "concrete", "wine_red"), (0, 1)
DRAW_COUNT = 200


def read_numeric_table(directory: Path, name: str) -> np.ndarray:
    return pd.read_csv(directory / f"{name}.csv").drop(columns="class", errors="ignore").to_numpy(float)


def sample_mask(shape: tuple[int, int], fraction: float, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).random(shape) < fraction


def build_forest() -> IterativeImputer:
    return IterativeImputer(RandomForestRegressor(50, max_features="sqrt", n_jobs=-1, random_state=0), max_iter=4)


def time_imputer(imputer, incomplete) -> tuple[np.ndarray, float]:
    start = time.perf_counter()
    return imputer.fit_transform(incomplete), time.perf_counter() - start


def compute_error(imputed: np.ndarray, values: np.ndarray, mask: np.ndarray) -> float:
    """The mean squared error over the masked cells, in each column's standard deviations."""
    return float((((imputed - values) / values.std(0)) ** 2)[mask].mean())


def compute_coverage(imputer: IWAEImputer, values: np.ndarray, mask: np.ndarray) -> float:
    """Of central 90% intervals. Ties are broken at random, or a discrete column's interval would hold more."""
    draws = np.stack(imputer.model_.impute(np.where(mask, np.nan, values), num_imputations=DRAW_COUNT, seed=0))
    ties = np.random.default_rng(0).random(values.shape) * (1 + (draws == values).sum(0))
    rank = ((draws < values).sum(0) + ties) / (DRAW_COUNT + 1)
    return float((abs(rank - 0.5) < 0.45)[mask].mean())


def compare_accuracy(directory: Path) -> None:
    print_heading("table", "missing", "iwae_dist", "forest", "MICE", "column mean", "90% intervals cover")
    for fraction in (0.5, 0.2):
        for name in NUMERIC_TABLES:
            values, rows = read_numeric_table(directory, name), []
            for seed in MASK_SEEDS:
                mask = sample_mask(values.shape, fraction, seed)
                imputers = [IWAEImputer(), build_forest(), IterativeImputer(), SimpleImputer()]
                outputs = [imputer.fit_transform(np.where(mask, np.nan, values)) for imputer in imputers]
                errors = [compute_error(output, values, mask) for output in outputs]
                rows.append([*errors, compute_coverage(imputers[0], values, mask)])
            *errors, coverage = np.mean(rows, 0)
            print_row(name, f"{fraction:.0%}", *(f"{error:.3f}" for error in errors), f"{coverage:.1%}")


def compare_likelihood(directory: Path) -> None:
    """Every column is `real` here, so that both scores are densities over the same space."""
    print_heading("table", "held-out NLL, iwae_dist", "full-covariance Gaussian")
    for name in NUMERIC_TABLES:
        values = np.random.default_rng(0).permutation(np.unique(read_numeric_table(directory, name), axis=0))
        # Noise of a thousandth of a deviation, and of one unit for integers, leaves no exact ties to exploit.
        width = np.where((values % 1 == 0).all(0), 1, 1e-3 * values.std(0))
        values += width * (np.random.default_rng(1).random(values.shape) - 0.5)
        test, train = np.split(values / values.std(0), [len(values) // 5])
        columns = ",".join(f"{index}:real" for index in range(values.shape[1]))
        model = IWAEImputer({"data.columns": columns}).fit(train).model_
        gaussian = multivariate_normal(train.mean(0), np.cov(train.T))
        print_row(
            name, f"{-model.log_likelihood(test, 5000, seed=0).mean():.2f}", f"{-gaussian.logpdf(test).mean():.2f}"
        )


def compare_adult(directory: Path) -> None:
    import miceforest

    table = pd.read_csv(directory / "adult-train.csv", header=None, skipinitialspace=True, na_values="?")
    table = table.add_prefix("x").astype({f"x{key}": "category" for key in table.select_dtypes(exclude="number")})
    mask = pd.DataFrame(sample_mask(table.shape, 0.2, 0), columns=table.columns) & table.notna()
    numeric, categorical = table.select_dtypes("number").columns, table.select_dtypes("category").columns

    def run_miceforest(incomplete: pd.DataFrame, **settings) -> pd.DataFrame:
        kernel = miceforest.ImputationKernel(incomplete, random_state=0, **settings)
        kernel.mice(3)
        return kernel.complete_data()

    programs = {
        "iwae_dist": IWAEImputer().fit_transform,
        # Its default mean matching fails on this table's rare categories.
        "miceforest, fast mean matching": lambda incomplete: run_miceforest(incomplete, mean_match_strategy="fast"),
        "miceforest, no mean matching": lambda incomplete: run_miceforest(incomplete, mean_match_candidates=0),
        "mean and mode": lambda data: data.fillna(
            data[numeric].mean().to_dict() | data[categorical].mode().iloc[0].to_dict()
        ),
    }
    print_heading("adult, 20% missing", "numeric error", "wrong categories")
    for name, impute in programs.items():
        imputed = impute(table.mask(mask))
        error = compute_error(*(frame[numeric].to_numpy() for frame in (imputed, table, mask)))
        is_wrong = imputed[categorical].to_numpy() != table[categorical].to_numpy()
        print_row(name, f"{error:.3f}", f"{is_wrong[mask[categorical]].mean():.1%}")


def compare_speed(directory: Path) -> None:
    """On wine_red's rows, resampled with noise."""
    print_heading("rows", "forest's rounds", "iwae_dist, seconds", "error", "forest, seconds", "error")
    source, generator = read_numeric_table(directory, "wine_red"), np.random.default_rng(0)
    for row_count, round_count in [(5_000, 4), (100_000, 1)]:  # every round takes as long as the first
        values = generator.choice(source, row_count) + 0.3 * source.std(0) * generator.normal(size=(row_count, 12))
        mask, cells = sample_mask(values.shape, 0.2, 0), []
        for imputer in (IWAEImputer(), build_forest().set_params(max_iter=round_count)):
            imputed, seconds = time_imputer(imputer, np.where(mask, np.nan, values))
            cells += [f"{seconds:.0f}", f"{compute_error(imputed, values, mask):.3f}"]
        print_row(f"{row_count:,}", round_count, *cells)


COMPARISONS = {
    "accuracy": compare_accuracy,
    "likelihood": compare_likelihood,
    "adult": compare_adult,
    "speed": compare_speed,
}

if __name__ == "__main__":
    warnings.filterwarnings("ignore", "(?s).*Early stopping criterion")
    for comparison in sys.argv[2:] or COMPARISONS:
        COMPARISONS[comparison](Path(sys.argv[1]))
