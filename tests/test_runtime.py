"""Faults of a node, with torch's view of the hardware replaced."""

import os
import re
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT

from iwae_dist import UserError
from iwae_dist.runtime import launcher
from iwae_dist.runtime.distributed import init_distributed
from iwae_dist.runtime.precision import resolve_precision


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)


def set_launcher(monkeypatch, options=(), arguments=(), environment=None):
    parent = SimpleNamespace(
        cmdline=lambda: ["python", "bin/accelerate", "launch", *options, "-m", "iwae_dist", *arguments],
        environ=lambda: environment or {},
    )
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setattr("psutil.Process", lambda _: parent)
    monkeypatch.setattr("sys.argv", ["__main__.py", *arguments])


def test_driver_too_old_for_torch_is_refused(two_gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn("driver is too old", stacklevel=1))
    with pytest.raises(UserError, match=r"cannot use this machine's 2 GPUs \(driver is too old\)"):
        launcher.select_device()


def test_more_ranks_than_gpus_are_refused_before_the_group_exists(two_gpus, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    with pytest.raises(UserError, match="3 processes were started on a node with 2 visible GPUs"), init_distributed():
        pass
    assert not torch.distributed.is_initialized()


def test_use_cpu_holds_although_the_launcher_overwrites_it(two_gpus, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "False")
    assert launcher.count_gpus() == 2
    set_launcher(monkeypatch, environment={"ACCELERATE_USE_CPU": "true"})
    assert launcher.select_device().type == "cpu"


@pytest.mark.parametrize(
    ("options", "arguments", "expected"),
    [
        (["--mixed_precision", "no"], ["train"], "fp32"),
        (["--mixed-precision=no"], [], "fp32"),
        ([], ["train", "--notes", "baseline for --mixed_precision no"], "auto"),
        ([], ["train", "--notes", "--mixed_precision=no"], "auto"),
    ],
)
def test_only_the_launchers_own_options_set_the_precision(options, arguments, expected, monkeypatch):
    set_launcher(monkeypatch, options, arguments)
    assert launcher.apply_launcher_precision("auto") == expected


@pytest.mark.parametrize("error_type", [torch.distributed.DistBackendError, RuntimeError])
def test_nccl_error_is_shown(error_type):
    with pytest.raises(UserError, match="NCCL failed: NCCL error: Duplicate GPU detected"), init_distributed():
        raise error_type("NCCL error:\nDuplicate GPU detected")


@pytest.mark.parametrize(("has_onednn", "expected"), [(True, "bf16"), (False, "fp32")])
def test_bf16_on_a_cpu_needs_onednn(has_onednn, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"bf16": True})
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: has_onednn)
    assert resolve_precision("auto", torch.device("cpu")) == expected


@pytest.mark.parametrize(("use_cpu", "exit_code", "text"), [("false", 2, "cannot use"), ("true", 0, "one-gpu.yaml")])
def test_train_script_starts_no_cpu_rank_for_an_unusable_gpu(use_cpu, exit_code, text, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/accelerate").write_text('#!/bin/sh\necho "$@"')
    (tmp_path / "bin/accelerate").chmod(0o755)
    (tmp_path / "installed.toml").write_bytes((ROOT / "pyproject.toml").read_bytes())
    patch = "import torch; torch.cuda.device_count, torch.cuda.is_available = lambda: 8, lambda: False"
    (tmp_path / "sitecustomize.py").write_text(patch)
    env = os.environ | {"IWAE_VENV": str(tmp_path), "PYTHONPATH": str(tmp_path), "ACCELERATE_USE_CPU": use_cpu}
    env["PATH"] = f"{os.path.dirname(sys.executable)}:{env['PATH']}"
    process = subprocess.run([ROOT / "launch/train.sh"], env=env, capture_output=True, text=True)
    assert process.returncode == exit_code and text in process.stdout + process.stderr
    assert (process.stdout + process.stderr).count("\n") == 1


def test_imports_point_down_the_layers():
    layers = [
        "cli",
        "api",
        "reports",
        "training",
        "tracking",
        "evaluation",
        "checkpointing",
        "estimators",
        "model",
        "data",
        "runtime",
    ]
    for index, layer in enumerate(layers):
        for path in (ROOT / "iwae_dist" / layer).glob("*.py"):
            assert not set(re.findall(r"from iwae_dist\.(\w+)", path.read_text())) & set(layers[:index]), path
