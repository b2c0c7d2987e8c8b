import csv
import json
import struct
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

import iwae_dist
from iwae_dist import cli
from iwae_dist.api.model import Model
from iwae_dist.config import ModelConfig
from iwae_dist.data.builtin import SAMPLE
from iwae_dist.data.schema import KINDS_BY_LIKELIHOOD, Schema
from iwae_dist.model.builder import build_components
from iwae_dist.presets import resolve_config
from iwae_dist.runtime.distributed import DistributedContext
from iwae_dist.training.job import Job

ROOT = Path(__file__).parents[1]
DIGITS = np.load(SAMPLE)["train"]
TINY = {
    "model.likelihood": "bernoulli",
    "model.latents": 4,
    "model.widths": 16,
    "objective.k": 3,
    "train.epochs": 4,
    "train.batch_size": 16,
    "train.precision": "fp32",
    "eval.k": 20,
    "eval.validation_k": 4,
    "wandb.mode": "disabled",
}
VARIANTS = {
    "vae": {"objective.name": "vae", "data.binarize": "static"},
    "dreg": {"objective.name": "dreg", "model.latents": "4,2", "objective.kl_warmup": 0.5, "model.init": "glorot"}
    | {"model.covariance": "full"},
    "miwae": {"objective.name": "miwae", "objective.m": 2, "model.likelihood": "gaussian"},
    "ciwae": {"objective.name": "ciwae", "model.network": "residual", "optimizer.name": "muon"}
    | {"train.averaging": 1},
    "piwae": {"objective.name": "piwae", "objective.m": 2, "model.likelihood": "logistic", "model.context": True},
    "renyi": {"objective.name": "renyi", "model.prior": "mixture", "optimizer.schedule": "linear"},
    "resampled": {
        "objective.name": "dreg",
        "objective.resample": 2,
        "objective.early_share": 0.4,
        "model.context": True,
    },
    "conv": {"model.network": "conv", "model.channels": 8, "model.conv_depth": 1, "model.activation": "silu"},
}


def make_model(size=12, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    config = ModelConfig(**{"latents": (3,), "widths": (8,), "likelihood": "bernoulli"} | settings)
    shape = size if isinstance(size, tuple) else (size,)
    return Model(build_components(config, schema := Schema(KINDS_BY_LIKELIHOOD[config.likelihood], shape)), schema).to(
        dtype
    )


def make_job(options, preset="reference", **arguments):
    return Job(resolve_config(preset, options), DistributedContext(), **arguments)


def sample_bits(*shape):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(1)) < 0.4).float()


def to_flags(options):
    return [f"--{key}={value}" for key, value in options.items()]


def build_train_args(options, out):
    return ["train", "--config", "reference", *to_flags(options), f"--out={out}"]


def call_cli(*args):
    """The command line in this process."""
    cli.run(list(map(str, args)))


def evaluate_json(capsys, *args):
    capsys.readouterr()
    call_cli("evaluate", *args, "--eval.k=20", "--train.precision=fp32", "--json")
    return json.loads(capsys.readouterr().out)


def read_table(path):
    with open(path, newline="", errors="surrogateescape") as file:
        return list(csv.DictReader(file))


def to_idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def save_array(path, array):
    np.save(path, array)
    return path


def train_tiny(out, data, **options):
    """A short run with the inferred schema. `data` is a path or an array, and `a__b=1` is the option a.b."""
    path = data if isinstance(data, Path) else save_array(out.with_suffix(".npy"), data)
    defaults = {key: value for key, value in TINY.items() if key != "model.likelihood"} | {"train.epochs": 2}
    options = {key.replace("__", "."): value for key, value in options.items()}
    return iwae_dist.train("reference", defaults | {"data.path": path, "out": out} | options)


def read_final_state(out):
    return load_file(max(Path(out).glob("checkpoints/*.safetensors")))


def read_history(out):
    rows = map(json.loads, (Path(out) / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if "second" not in key} for row in rows]


def read_results(out):
    return json.loads((Path(out) / "results.json").read_text())


def assert_same_run(a, b, atol=0.0):
    """Weights, optimizer state, curves and the test NLL; bit for bit unless `atol` is given."""
    actual, expected = read_final_state(a), read_final_state(b)
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():  # optimizer moments can be far larger than weights
        assert (actual[name] - tensor).abs().max() <= atol * max(1, tensor.abs().max()), name
    torch.testing.assert_close(read_history(a), read_history(b), atol=100 * atol, rtol=atol)
    torch.testing.assert_close(read_results(a)["test_nll"], read_results(b)["test_nll"], atol=100 * atol, rtol=0)


def take_snapshot(directory):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(directory).rglob("*") if path.is_file()}
