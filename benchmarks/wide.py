"""Every objective, model, likelihood, command and call, on small and large inputs. Name parts to run only those."""

import json
import os
import sys
import tempfile
from pathlib import Path

import common
import numpy as np
import torch
from common import SCALE, build_train_args, call_cli, make_digits, measure_seconds, print_heading, print_row, run_child

import iwae_dist
from iwae_dist.config import Config
from iwae_dist.presets import resolve_config

COLOUR = {"model.likelihood": "logistic", "colour": True}
CASES = {
    "iwae, k=5, batch 250": {},
    "batch 20": {"train.batch_size": 20},
    "batch 2,000": {"train.batch_size": 2000},
    "k=1": {"objective.k": 1},
    "k=500, batch 20": {"objective.k": 500, "train.batch_size": 20},
    **{name: {"objective.name": name} for name in ("vae", "dreg", "ciwae", "renyi")},
    **{f"{name}, m=2": {"objective.name": name, "objective.m": 2} for name in ("miwae", "piwae")},
    "dreg, k=50, resample 4": {"objective.name": "dreg", "objective.k": 50, "objective.resample": 4},
    "two layers, dreg": {"model.latents": "100,50", "model.widths": "200,100", "objective.name": "dreg"},
    "residual, mixture prior": {"model.network": "residual", "model.activation": "silu", "model.prior": "mixture"},
    "conv": {"model.network": "conv", "model.activation": "silu"},
    "relu": {"model.activation": "relu"},
    "gaussian": {"model.likelihood": "gaussian"},
    "logistic, 32x32 colour": COLOUR,
}


def time_training(scratch: Path) -> None:
    rate = common.measure_matrix_rate()
    print_heading("training", "compiled images/s", "of matrix rate", "eager images/s")
    for number, (name, case) in enumerate(CASES.items()):
        if os.environ.get("CASE", "") not in name:
            continue
        options = {key: value for key, value in case.items() if key != "colour"}
        shape = (3, 32, 32) if "colour" in case else (1, 28, 28)
        flops = common.count_flops(resolve_config("reference", {"model.likelihood": "bernoulli"} | options), shape)
        count = min(60_000, int(2e11 / flops)) * SCALE
        data = (
            np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)
            if "colour" in case
            else make_digits(count)
        )
        speeds = []
        for compile in (True, False):
            torch.compiler.reset()
            directory = scratch / f"{number}-{compile}"
            call_cli(*build_train_args(directory, data, options | {"train.compile": compile, "wandb.mode": "disabled"}))
            speeds.append(common.read_results(directory)["train_images_per_second"])
        print_row(name, f"{speeds[0]:,.0f}", f"{speeds[0] * flops / rate:.0%}", f"{speeds[1]:,.0f}")


def train_model(scratch: Path) -> Path:
    call_cli(*build_train_args(scratch / "model", make_digits(5000), {"wandb.mode": "disabled"}))
    return scratch / "model/run"


def time_calls(scratch: Path) -> None:
    model = iwae_dist.load(train_model(scratch), common.DEVICE)
    x, hidden = torch.tensor(make_digits(10_000) > 127).flatten(1).float(), torch.arange(784) >= 392
    actions = {
        "log_likelihood, k=5000": (100, lambda x: model.log_likelihood(x)),
        "log_likelihood, k=5000, precision auto": (100, lambda x: model.log_likelihood(x, precision="auto")),
        "log_likelihood, k=1": (10_000, lambda x: model.log_likelihood(x, 1)),
        "posterior_mean": (2000, model.posterior_mean),
        "reconstruct": (2000, model.reconstruct),
        "impute": (100, lambda x: model.impute(x, hidden)),
        "interpolate": (10_000, lambda x: model.interpolate(x, x)),
        "sample": (10_000, lambda x: model.sample(len(x))),
    }
    print_heading("Python call", "ms for one example", "examples/s for many")
    for name, (many, action) in actions.items():
        one, all_ = (min(measure_seconds(lambda: action(x[:n])) for _ in range(2)) for n in (1, many))  # noqa: B023
        print_row(name, f"{1e3 * one:.1f}", f"{many / all_:,.0f}")


def time_commands(scratch: Path) -> None:
    run, data = train_model(scratch), ["--data.path", scratch / "model/train.npy"]
    lines = {
        "--help": ["--help"],
        "train --config quickstart": ["train", "--config=quickstart", "--wandb.mode=offline", "--out", scratch / "q"],
        "evaluate, 2 examples": ["evaluate", run],
        "sample": ["sample", run, "--out", scratch / "a.png"],
        **{name: [name, run, *data, "--out", scratch / "a.png"] for name in ("reconstruct", "interpolate", "impute")},
        "encode, 5,000 examples": ["encode", run, *data, "--out", scratch / "a.npy"],
        "report": ["report", run, "--out", scratch / "a.html"],
    }
    print_heading("command", "seconds")
    print_row("python -c 'import torch', for scale", f"{run_child('-c', 'import torch')[1]:.2f}")
    for name, args in lines.items():
        print_row(name, f"{run_child('-m', 'iwae_dist', *args)[1]:.2f}")


def measure_memory(scratch: Path) -> None:
    run = train_model(scratch)
    print_heading("work", "seconds", "peak GB")
    for n, k in [(20, 500), (20, 100_000), (600_000, 1)]:
        np.save(scratch / "x.npy", make_digits(n))
        _, time, gb = run_child("-m", "iwae_dist", "evaluate", run, "--data.path", scratch / "x.npy", "--eval.k", k)
        print_row(f"evaluate {n:,} examples, k={k:,}", f"{time:.1f}", f"{gb:.2f}")
    for name, limit in [("on the device", Config().data.device_gb), ("memory-mapped", 0)]:
        options = {"data.device_gb": limit, "data.validation": 1000, "train.compile": True}
        _, time, gb = run_child("-m", "iwae_dist", *build_train_args(scratch / name, make_digits(600_000), options))
        speed = common.read_results(scratch / name)["train_images_per_second"]
        print_row(f"an epoch of 600,000 examples {name}: {speed:,.0f} images/s", f"{time:.1f}", f"{gb:.2f}")


def time_ranks(scratch: Path) -> None:
    most = torch.cuda.device_count() if common.DEVICE.type == "cuda" else 2
    print_heading("ranks of one thread or GPU", "training images/s, k=50", "evaluation images/s, k=5000")
    np.save(scratch / "x.npy", make_digits(600 * SCALE))
    for count in sorted({1, most}):
        launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}"]
        directory, env = scratch / f"ranks-{count}", {"OMP_NUM_THREADS": "1"}
        options = {"objective.k": 50, "train.compile": True}
        run_child(
            *launch, "-m", "iwae_dist", *build_train_args(directory, make_digits(15_000 * SCALE), options), env=env
        )
        args = ["evaluate", f"{directory}/run", f"--data.path={scratch}/x.npy", "--train.compile=true", "--json"]
        output = run_child(*launch, "-m", "iwae_dist", *args, env=env)[0]
        results = json.loads([line for line in output.splitlines() if line.startswith("{")][-1])
        speed = common.read_results(directory)["train_images_per_second"]
        print_row(count, f"{speed:,.0f}", f"{results['eval_images_per_second']:,.1f}")


def time_grid(scratch: Path) -> None:
    """Eight runs on one rank and on two, or on a GPU sixteen seeds of `reference` and eight of `mnist`."""
    print_heading("grid", "ranks", "seconds", "images/s, first step to last")
    cases = [("reference", 16, 1), ("mnist", 8, 1)] if common.IS_GPU else [("reference", 8, 1), ("reference", 8, 2)]
    for preset, seed_count, rank_count in cases:
        launch = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={rank_count}",
        ]
        directory, seeds = scratch / f"{preset}-{rank_count}", ",".join(map(str, range(seed_count)))
        options = {"config": preset, "train.epochs": 20 if common.IS_GPU else 2, "train.compile": common.IS_GPU}
        args = build_train_args(directory, make_digits(60_000), options)[1:]
        seconds = run_child(
            *launch, "-m", "iwae_dist", "grid", *args, f"--param=seed={seeds}", env={"OMP_NUM_THREADS": "1"}
        )[1]
        rate = json.loads((directory / "run/grid.json").read_text())["train_images_per_second"]
        print_row(f"{seed_count} seeds of {preset}", rank_count, f"{seconds:.1f}", f"{rate:,.0f}")


if __name__ == "__main__":
    parts = {
        "training": time_training,
        "calls": time_calls,
        "commands": time_commands,
        "memory": measure_memory,
        "ranks": time_ranks,
        "grid": time_grid,
    }
    with tempfile.TemporaryDirectory() as scratch:
        for part in sys.argv[1:] or parts:
            parts[part](Path(scratch))
