"""What the benchmarks share: data, clocks, child processes and the machine's matrix rate."""

import contextlib
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import iwae_dist
from iwae_dist import cli
from iwae_dist.config import Config, ObjectiveConfig
from iwae_dist.data.builtin import SAMPLE
from iwae_dist.data.schema import KINDS_BY_LIKELIHOOD, Schema
from iwae_dist.model.builder import build_components
from iwae_dist.model.iwae import IWAE
from iwae_dist.runtime.launcher import select_device
from iwae_dist.runtime.precision import DTYPES, resolve_precision
from iwae_dist.training.loss import Surrogate

DEVICE = select_device()
IS_GPU, PRECISION = DEVICE.type == "cuda", resolve_precision("auto", DEVICE)
SCALE = 50 if IS_GPU else 1  # of the amount of work
# A process inherits its parent's peak memory, so a small one in between starts the measured one.
MEASURE = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print("", usage.ru_maxrss)
sys.exit(status != 0)
"""


def make_digits(n: int) -> np.ndarray:
    """The embedded digits, repeated, with the row's index in a corner to make them distinct."""
    digits = np.resize(np.load(SAMPLE)["train"], (n, 28, 28))
    digits[:, 0, :4] = np.arange(n, dtype=np.uint32)[:, None].view(np.uint8)
    return digits


def read_clock() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_seconds(action) -> float:
    start = read_clock()
    action()
    return read_clock() - start


def measure_matrix_rate() -> float:
    """FLOP/s of large square products, in the precision that training uses here."""
    size = 2048 if DEVICE.type == "cpu" else 8192
    a = torch.randn(size, size, device=DEVICE, dtype=DTYPES[PRECISION])
    out = torch.empty_like(a)
    return 2 * size**3 / min(measure_seconds(lambda: torch.mm(a, a, out=out)) for _ in range(15))


def call_cli(*args) -> str:
    """The command line, in this process; returns what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()):
        cli.run(list(map(str, args)))
    return out.getvalue()


def count_flops(config: Config, shape: tuple[int, ...], eval_k: int | None = None) -> float:
    """Of the matrix products and convolutions for one example: in a training step, or evaluated at `eval_k`."""
    model = IWAE(
        build_components(config.model, schema := Schema(KINDS_BY_LIKELIHOOD[config.model.likelihood], shape)), schema
    )
    objective = ObjectiveConfig(k=eval_k) if eval_k else config.objective
    with FlopCounterMode(display=False) as counter:
        surrogate, _ = Surrogate(model)(
            model.data_mean[None], torch.zeros(1, dtype=torch.int32), objective, torch.ones(())
        )
        if not eval_k:
            surrogate.sum().backward()
    return counter.get_total_flops()


def build_options(directory: Path, data: np.ndarray, options: dict, test_count: int = 2) -> dict:
    """A run with all its usual work; validation takes a sixtieth of the data, as on MNIST."""
    directory.mkdir(exist_ok=True)
    np.save(directory / "train.npy", data)
    np.save(directory / "test.npy", np.resize(data[:, ::-1], (test_count, *data.shape[1:])))
    base = {"out": directory / "run", "train.epochs": 1, "wandb.mode": "offline", "eval.k": 1}
    base |= {"data.path": directory / "train.npy", "data.test_path": directory / "test.npy"}
    return base | {"data.validation": max(1, len(data) // 60), "model.likelihood": "bernoulli"} | options


def build_train_args(directory: Path, data: np.ndarray, options: dict) -> list[str]:
    return [
        "train",
        "--config=reference",
        *(f"--{key}={value}" for key, value in build_options(directory, data, options).items()),
    ]


def train(preset: str, directory: Path, data: np.ndarray, options: dict, test_count: int = 2, model=None) -> dict:
    with contextlib.redirect_stdout(io.StringIO()):
        return iwae_dist.train(preset, build_options(directory, data, options, test_count), model=model)


def read_results(directory: Path) -> dict:
    return json.loads((directory / "run/results.json").read_text())


def run_child(*args, env: dict | None = None) -> tuple[str, float, float]:
    """Run Python. Returns its output, its seconds and its peak resident GB."""
    start = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-Sc", MEASURE, sys.executable, *map(str, args)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | (env or {}),
        text=True,
    )
    if process.returncode:
        sys.exit(process.stdout)
    output, _, peak_kb = process.stdout.rpartition(" ")
    return output, time.perf_counter() - start, int(peak_kb) / 1e6


def print_row(*cells) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_heading(*cells) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
