"""Run directories to the rows of a comparison, with the published NLL for each run that has one."""

from dataclasses import dataclass
from typing import Any

from iwae_dist.checkpointing.run_directory import RunDirectory, list_run_directories
from iwae_dist.config import Config, ModelConfig, abbreviate_home

# Burda, Grosse and Salakhutdinov, arXiv:1509.00519, Table 1: (layers, k) -> test NLL of the VAE and the IWAE.
BURDA = {
    (1, 1): (86.76, 86.76),
    (1, 5): (86.47, 85.54),
    (1, 50): (86.35, 84.78),
    (2, 1): (85.33, 85.33),
    (2, 5): (85.01, 83.89),
    (2, 50): (84.78, 82.90),
}
BURDA_LAYERS = {((50,), (200,)): 1, ((100, 50), (200, 100)): 2}
FOOTNOTE = (
    "NLL is in nats, with its standard error over the test examples. A published NLL is from Table 1 of Burda et "
    "al. (arXiv:1509.00519), and stands only where data, binarization, architecture, bound and both k match."
)


def get_published_nll(config: Config) -> float | None:
    data, model, objective = config.data, config.model, config.objective
    same_test = (data.name, data.path, data.test_path, config.data.binarize) == ("mnist", None, None, "dynamic")
    # Any other setting, such as model.context, makes it a different model.
    free_names = ("latents", "widths", "init", "center", "components", "channels", "conv_depth")
    free_settings = {name: getattr(model, name) for name in free_names}
    same_parts = model in [ModelConfig(likelihood=name, **free_settings) for name in ("auto", "bernoulli")]
    row = BURDA.get((BURDA_LAYERS.get((model.latents, model.widths), 0), objective.k))
    column = {"vae": 0, "iwae": 1, "dreg": 1}.get(objective.name)
    return (
        row[column]
        if row
        and column is not None
        and same_test
        and same_parts
        and not config.init
        and (config.eval.method, config.eval.k) == ("importance", 5000)
        else None
    )


@dataclass(frozen=True)
class Run:
    name: str
    directory: RunDirectory
    config: Config
    history: list[dict[str, Any]]
    results: dict[str, Any] | None

    def format_row(self) -> dict[str, str]:
        config, model, results = self.config, self.config.model, self.results
        groups = f", m={config.objective.m}" if config.objective.m > 1 else ""
        test = f", tested on {config.data.test_path.rpartition('/')[2]}" if config.data.test_path else ""
        parent = (results or {}).get("parent") or config.init
        origin = f", from {abbreviate_home(parent)}" if parent else ""
        row = {
            "Run": self.name,
            "Data": f"{config.data.label}{test}, binarize {config.data.binarize}",
            "Model": f"{model.network} {'+'.join(map(str, model.latents))}, {model.likelihood}{origin}",
            "Objective": f"{config.objective.name}, k={config.objective.k}{groups}",
            "Epochs": f"{len(self.history)} of {config.train.epochs}",
            "Test NLL": "unfinished",
        } | dict.fromkeys(["Published", "Active units", "Images/s", "Hardware"], "")
        if results:
            error = "" if results["test_nll_se"] is None else f" ± {results['test_nll_se']:.2f}"
            caveat = "" if results["is_likelihood"] else ", no likelihood: grey pixels"
            caveat += ", not held out" * (results.get("is_held_out", not config.init) is False)
            caveat += ", validation diverged" * results.get("validation_diverged", False)
            published = get_published_nll(config)
            row["Test NLL"] = f"{results['test_nll']:.2f}{error} ({config.eval.method}, k={results['eval_k']}{caveat})"
            row["Published"] = f"{published:.2f}" if published else ""
            row["Active units"] = "+".join(map(str, results["active_units_per_layer"]))
            row["Images/s"] = f"{results['train_images_per_second']:,.0f}"
            row["Hardware"] = f"{results['world_size']} on {results['device']}, {results['precision']}"
        return row | {"Notes": config.notes}


def read_runs(paths: list[str]) -> list[Run]:
    """A grid's directory stands for all its runs."""
    directories = []
    for directory in map(RunDirectory, paths):
        is_grid = not directory.identity_file.exists()
        directories += (list_run_directories(directory.path) if is_grid else []) or [directory]
    directories = list({directory.path.resolve(): directory for directory in directories}.values())
    names = [directory.name for directory in directories]
    return [
        Run(
            name if names.count(name) == 1 else str(directory.path),
            directory,
            directory.read_config(),
            directory.read_history(),
            directory.read_results(),
        )
        for name, directory in zip(names, directories, strict=True)
    ]


# The curves of both kinds of report: title, and the metric of each epoch's row.
CURVES = {
    "Validation NLL": "validation_nll",
    "Training bound": "train_bound",
    "Active units": "active_units",
    "Effective sample size": "effective_sample_size",
    "Images per second": "images_per_second",
}
