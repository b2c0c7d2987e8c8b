"""Building, loading and training a model: the package's functions, and what the command line calls."""

import os
import pkgutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from iwae_dist import rng
from iwae_dist.api.model import Model
from iwae_dist.checkpointing.checkpoint import Checkpoint
from iwae_dist.checkpointing.sources import open_checkpoint
from iwae_dist.config import Config, ModelConfig, flatten
from iwae_dist.data.readers import is_table_file, read_sources
from iwae_dist.data.schema import KINDS_BY_LIKELIHOOD, Schema, is_tabular
from iwae_dist.data.source import Source, wrap_data
from iwae_dist.errors import UserError, format_error
from iwae_dist.estimators.objectives import Bound
from iwae_dist.model.builder import build_components
from iwae_dist.model.custom import adapt_components
from iwae_dist.options import apply_options
from iwae_dist.presets import resolve_config
from iwae_dist.runtime.distributed import JOB_LOCK
from iwae_dist.runtime.memory import CPU
from iwae_dist.training.grid import run_grid
from iwae_dist.training.run import run_training, train_without_files


def build_model(
    encoder: nn.Module,
    decoder: nn.Module,
    input_shape: Sequence[int],
    likelihood: str = "bernoulli",
    prior: Any = None,
    bound: Bound | None = None,
) -> Model:
    """A model around your own modules, which it shares and does not copy.

    encoder: (B, *input_shape) -> (mean, log_variance), each (B, Z)
    decoder: (N, Z) -> the likelihood's parameters; for bernoulli, logits (N, *input_shape) or (N, D)
    prior: has `log_prob(z)`, (N, Z) -> (N,), and `sample(count)`; else standard normal
    bound: log-weights (B, k) -> (B,), which training maximizes in place of `objective.name`
    """
    shape = (input_shape,) if isinstance(input_shape, int) else tuple(input_shape)
    components = adapt_components(encoder, decoder, shape, likelihood, prior)
    if bound and (actual := tuple(bound(torch.zeros(2, 12)).shape)) != (2,):
        raise UserError(f"for log-weights of shape (2, 12), the bound must return shape (2,), not {actual}")
    model = Model(components, Schema(KINDS_BY_LIKELIHOOD[likelihood], shape))
    config = Config(model=ModelConfig("custom", latents=components.latent_sizes, likelihood=likelihood))  # type: ignore[arg-type]
    model.header, model.bound = {"config": config.to_dict(), "data": None, "split": None, "parent": None}, bound
    like = next(encoder.parameters(), torch.empty(0))
    return model.to(like.device, torch.promote_types(like.dtype, torch.float32))


def load(checkpoint: str | Path, device: str | torch.device = "cpu", model: Model | None = None) -> Model:
    """The model in a .safetensors file, a run directory or wandb://entity/project/name:alias.

    The weights of your own modules are loaded into `model`, from `build_model`, in place.
    """
    return restore_model(open_checkpoint(checkpoint), model).to(device)


def restore_model(checkpoint: Checkpoint, model: Model | None) -> Model:
    if model is None:
        if checkpoint.model_config.network == "custom":  # a name in a file is never imported
            raise UserError(
                "this checkpoint holds the weights of a user's own modules; pass "
                "model=iwae_dist.build_model(...) to load, or --model.factory module:function to a command"
            )
        with rng.fork_generator(0, CPU):  # building samples weights, which must not advance the caller's generator
            model = Model(build_components(checkpoint.model_config, checkpoint.schema), checkpoint.schema)
    _check_type(model, "model").restore(checkpoint)
    return model.eval()


def call_factory(name: str, seed: int) -> Model:
    """`module:function`, with the module in the working directory or installed."""
    sys.path.insert(0, os.getcwd())
    try:
        try:
            factory = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(f"cannot import model.factory {name}, as module:function: {format_error(error)}") from error
        if not callable(factory):
            raise UserError(f"model.factory {name} is not a function")
        with rng.fork_generator(seed, CPU):
            return _check_type(factory(), f"the result of model.factory {name}")
    finally:
        sys.path.remove(os.getcwd())


def train(
    config: Config | Mapping[str, Any] | str | Path | None = None,
    options: Mapping[str, Any] | None = None,
    *,
    model: Model | None = None,
    train_data: Any = None,
    validation_data: Any = None,
    test_data: Any = None,
) -> dict[str, Any]:
    """Run or resume a job, and return its results.

    `config` is a preset's name, a YAML file, a `Config`, or options over the default preset. `options`, nested or
    dotted, go over it. `model` is trained in place, and ends with the best weights. The data are arrays, tensors or
    DataFrames.
    """
    given = {"train": train_data, "validation": validation_data, "test": test_data}
    arrays = {split: wrap_data(f"{split}_data", data) for split, data in given.items() if data is not None}
    if config is None or isinstance(config, Mapping):
        first_options = config or {}
        settings = flatten(first_options) | flatten(options or {})
        if model is not None:
            settings["model.likelihood"] = _check_type(model, "model").schema.likelihood
        config = resolve_config(choose_preset(settings, arrays.get("train")), first_options)
    config = apply_options(config if isinstance(config, Config) else resolve_config(config), options or {})
    config = _apply_arrays(config, arrays)
    if model is not None and "model.factory" in config.explicit_keys:
        raise UserError("give either model or model.factory")

    with _use_torch_defaults() as restore:
        if model is None and config.model.factory:
            model = call_factory(config.model.factory, config.seed)
        if model is None:
            return run_training(config, arrays=arrays)[0]
        parent = model.to_checkpoint() if _check_type(model, "model").header["split"] else None
        restore.callback(_release_parameters, model, model.device, model.data_mean.dtype)
        results, best = run_training(config, model.to(torch.float32), model.bound, parent, arrays)
        assert best
        model.restore(best)
        return results


def choose_preset(settings: Mapping[str, Any], data: Source | None = None) -> str | None:
    """`tabular` for a table or an array with NaN, unless the dotted `settings` name another kind of model."""
    path = settings.get("data.path") and os.path.expanduser(str(settings["data.path"]))
    if settings.get("model.factory") or settings.get("model.likelihood", "auto") not in ("auto", "mixed"):
        return None
    if settings.get("model.likelihood") == "mixed" or (path and is_table_file(Path(path))):
        return "tabular"
    sources = [data] if data else []
    with suppress(UserError):  # the run itself reports an unreadable file
        sources = sources or (list(read_sources(Path(path)).values()) if path and Path(path).is_file() else [])
    return "tabular" if any(map(is_tabular, sources)) else None


def train_in_memory(preset: str, options: Mapping[str, Any], data: Any) -> Model:
    source, config = wrap_data("X", data), resolve_config(preset, options)
    unused = ("out", "init", "notes", "wandb.", "checkpoint.", "eval.k", "eval.method", "model.factory")
    for key in config.explicit_keys:
        if key.startswith(unused) or key.endswith("_path"):
            raise UserError(f"{key} has no effect here: this run has no files and no test set")
    with _use_torch_defaults():
        return restore_model(train_without_files(_apply_arrays(config, {"train": source}), source), None)


@contextmanager
def _use_torch_defaults() -> Iterator[ExitStack]:
    """Whatever the caller has set, which is restored afterwards."""
    with JOB_LOCK, ExitStack() as restore:
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        restore.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.get_default_device() != CPU:
            restore.enter_context(CPU)
        yield restore


def train_grid(configs: dict[str, Config], out: Path, runs_per_device: int | None) -> None:
    def build_custom_model(config: Config) -> tuple[Model | None, Bound | None]:
        model = call_factory(config.model.factory, config.seed) if config.model.factory else None
        return model, model.bound if model else None

    run_grid(configs, out, runs_per_device, build_custom_model)


def _check_type(model: Any, name: str) -> Model:
    if not isinstance(model, Model):
        raise UserError(
            f"{name} must come from iwae_dist.build_model or iwae_dist.load, but is a {type(model).__name__}"
        )
    return model


def _apply_arrays(config: Config, arrays: Mapping[str, Source]) -> Config:
    """The config then names no data that the arrays replace."""
    keys = {"train": ["data.name", "data.path"], "validation": ["data.validation_path"], "test": ["data.test_path"]}
    for split in arrays:
        for key in config.explicit_keys & set(keys[split]):
            raise UserError(f"give either {split}_data or {key}")
    options: dict[str, Any] = {"data.name": "custom"} if "train" in arrays else {}
    options |= {
        f"data.{split}_path": None if split in arrays else getattr(config.data, f"{split}_path")
        for split in ("validation", "test")
    }
    return apply_options(config, options, is_explicit=False) if arrays else config


def _release_parameters(model: Model, device: torch.device, dtype: torch.dtype) -> None:
    """Training made the parameters views of flat buffers, on its own device."""
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    model.to(device, dtype)
