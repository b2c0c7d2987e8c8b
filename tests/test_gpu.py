"""A check of one's own node: `launch/test.sh -m gpu`. Each test runs real processes on the GPU, against the CPU."""

import copy
import json
import subprocess
import sys
from functools import partial

import numpy as np
import processes
import pytest
import torch
from helpers import (
    ROOT,
    VARIANTS,
    assert_same_run,
    build_train_args,
    call_cli,
    make_model,
    read_history,
    read_results,
    sample_bits,
    to_flags,
)
from processes import build_launcher, find_free_port

import iwae_dist
from iwae_dist import rng
from iwae_dist.estimators.importance import ImportanceSampler
from iwae_dist.estimators.log_weights import sample_log_weights, sample_noise
from iwae_dist.presets import list_presets
from iwae_dist.runtime.precision import supports_bf16

pytestmark = pytest.mark.gpu
run_cli = partial(processes.run_cli, prefix=[sys.executable])  # CUDA does not support forked processes
GPU = {"ACCELERATE_USE_CPU": "false", "NCCL_SOCKET_IFNAME": "lo"}
TRAIN_SCRIPT = "for preset, options in json.loads(sys.argv[1]): iwae_dist.train(preset, options)"
STOP = {"do": "signal", "signals": ["SIGTERM"], "step": 9}


@pytest.fixture
def run_on_gpu(monkeypatch):
    """Runs Python code in a process that sees the GPU. The tests' own process is kept on the CPU."""

    def run_script(code, argument=None):
        with monkeypatch.context() as patch:
            for name, value in (GPU | {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}:{':'.join(sys.path)}"}).items():
                patch.setenv(name, value)
            command = [
                sys.executable,
                "-c",
                f"import json, sys, torch, iwae_dist\n{code}",
                json.dumps(argument, default=str),
            ]
            process = subprocess.run(command, capture_output=True, text=True, timeout=400)
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    return run_script


def assert_captured(out, is_compiled=False):
    results = read_results(out)
    assert results["device"] != "cpu" and results["cuda_graph"] and results["compiled"] == is_compiled


def get_16_bit_precision():
    return "bf16" if supports_bf16(torch.device("cuda")) else "fp16"


def test_every_objective_and_likelihood_is_captured_and_equals_the_cpu(tiny, tmp_path, run_on_gpu):
    jobs = {name: tiny | options for name, options in VARIANTS.items()}
    run_on_gpu(TRAIN_SCRIPT, [("reference", job | {"out": tmp_path / name}) for name, job in jobs.items()])
    for name, job in jobs.items():
        assert_captured(tmp_path / name)
        iwae_dist.train("reference", job | {"out": tmp_path / f"{name}-cpu"})
        assert_same_run(
            tmp_path / name, tmp_path / f"{name}-cpu", atol=1e-2 if name == "conv" else 5e-4
        )  # cuDNN uses TF32


def test_every_preset_is_captured_and_equals_its_uncaptured_run(tiny, tmp_path, run_on_gpu):
    options = {key: value for key, value in tiny.items() if not key.startswith(("model.", "objective.", "train."))}
    options |= {"model.likelihood": "bernoulli", "train.epochs": 2, "train.batch_size": 27}
    jobs = [
        (preset, options | {"train.cuda_graph": mode, "out": tmp_path / f"{preset}-{mode}"})
        for preset in list_presets()
        for mode in ("auto", False)
    ]
    run_on_gpu(TRAIN_SCRIPT, jobs)
    for preset in list_presets():
        assert_captured(tmp_path / f"{preset}-auto")
        assert not read_results(tmp_path / f"{preset}-False")["cuda_graph"]
        assert_same_run(tmp_path / f"{preset}-auto", tmp_path / f"{preset}-False", atol=1e-2 if preset == "best" else 0)


def test_table_is_captured_and_equals_the_cpu(tmp_path, run_on_gpu):
    x = np.random.default_rng(0).normal(size=(200, 4))
    x = np.where(x[::-1] > 1, np.nan, np.c_[x[:, 0], x[:, 1].clip(0), x[:, 2].round(), (30 * x[:, 3]).round()])
    np.save(tmp_path / "x.npy", x)
    options = {"data.path": tmp_path / "x.npy", "train.epochs": 3, "optimizer.name": "adam", "wandb.mode": "disabled"}
    run_on_gpu(TRAIN_SCRIPT, [("tabular", options | {"out": tmp_path / "gpu"})])
    assert_captured(tmp_path / "gpu")
    iwae_dist.train("tabular", options | {"out": tmp_path / "cpu"})
    assert read_results(tmp_path / "gpu")["test_nll"] == pytest.approx(
        read_results(tmp_path / "cpu")["test_nll"], abs=0.01
    )


@pytest.mark.parametrize("variant", ["vae", "ciwae", "resampled"])
def test_compiled_captured_run_equals_the_cpu(variant, tiny, tmp_path, run_on_gpu):
    options = tiny | VARIANTS[variant]
    run_on_gpu(TRAIN_SCRIPT, [("reference", options | {"train.compile": True, "out": tmp_path / "gpu"})])
    assert_captured(tmp_path / "gpu", is_compiled=True)
    iwae_dist.train("reference", options | {"out": tmp_path / "cpu"})
    assert_same_run(tmp_path / "gpu", tmp_path / "cpu", atol=5e-4)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_16_bit_run_is_close_to_fp32(is_compiled, tiny, tiny_run, tmp_path):
    run_cli(
        build_train_args(tiny | {"train.precision": get_16_bit_precision(), "train.compile": is_compiled}, tmp_path),
        env=GPU,
    )
    assert_captured(tmp_path, is_compiled)
    assert read_results(tmp_path)["test_nll"] == pytest.approx(read_results(tiny_run)["test_nll"], abs=0.5)


def test_captured_fp16_recovers_from_overflow_and_resumes_exactly(tiny, tmp_path):
    """The first loss scale, 65536, overflows on a last batch of one example."""
    options = tiny | {"train.precision": "fp16", "train.epochs": 10}
    run_cli(build_train_args(options, tmp_path / "whole"), env=GPU)
    rows = read_history(tmp_path / "whole")
    assert 0 < rows[-1]["skipped_steps"] < 20 and rows[-1]["validation_nll"] < rows[0]["validation_nll"] - 10
    run_cli(build_train_args(options, tmp_path / "parts"), exit_code=75, fault=STOP, env=GPU)
    run_cli(build_train_args(options, tmp_path / "parts"), env=GPU)
    assert_captured(tmp_path / "parts")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("is_compiled", [False, True])
def test_run_resumes_on_all_gpus_with_nccl_in_the_graph(is_compiled, tiny, tiny_run, tmp_path):
    """torchrun creates a process group even for one GPU, so DDP and NCCL are always captured."""
    args, gpu_count = build_train_args(tiny | {"train.compile": is_compiled}, tmp_path), torch.cuda.device_count()
    run_cli(args, exit_code=75, fault=STOP, env=GPU)
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={gpu_count}"]
    run_cli(args, prefix=[*torchrun, "--master-addr=127.0.0.1", f"--master-port={find_free_port()}"], env=GPU)
    assert read_results(tmp_path)["world_size"] == gpu_count
    assert_captured(tmp_path, is_compiled)
    assert_same_run(tmp_path, tiny_run, atol=1e-4)


def test_more_ranks_than_gpus_are_refused(tiny, tmp_path):
    prefix = build_launcher(torch.cuda.device_count() + 1)
    assert "visible GPUs" in run_cli(build_train_args(tiny, tmp_path), None, prefix=prefix, env=GPU).stderr


CUSTOM_SCRIPT = """
import custom_models
options = json.loads(sys.argv[1])
for name, mode in [("auto", "auto"), ("captured", True), ("synchronizing", True)]:
    model = custom_models.build_stochastic()
    if name == "synchronizing":
        model.decoders[0].register_forward_hook(lambda module, inputs, output: output.sum().item() and None)
    iwae_dist.train("reference", options | {"train.cuda_graph": mode, "out": f"{options['out']}/{name}"}, model=model)
"""


def test_users_modules_are_captured_on_request_and_survive_a_failed_capture(tiny, tmp_path, run_on_gpu):
    options = {key: value for key, value in tiny.items() if not key.startswith("model.")}
    assert run_on_gpu(CUSTOM_SCRIPT, options | {"out": tmp_path}).count("without a CUDA graph; capture failed") == 1
    assert [read_results(tmp_path / name)["cuda_graph"] for name in ("auto", "captured", "synchronizing")] == [
        False,
        True,
        False,
    ]
    for name in ("captured", "synchronizing"):
        assert_same_run(tmp_path / name, tmp_path / "auto", atol=1e-5)


COMMANDS_SCRIPT = """
from iwae_dist import cli
run, out = json.loads(sys.argv[1])
for name in ("sample", "reconstruct", "interpolate", "impute", "encode"):
    cli.run([name, run, "--out", f"{out}/{name}.npy"])
"""


def test_commands_give_the_cpus_outputs(tiny_run, tmp_path, run_on_gpu):
    run_on_gpu(COMMANDS_SCRIPT, [tiny_run, tmp_path])
    for name in ("reconstruct", "interpolate", "impute", "encode"):
        call_cli(name, tiny_run, "--out", tmp_path / "cpu.npy")
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npy"), np.load(tmp_path / "cpu.npy"), atol=1e-3)
    samples = np.load(tmp_path / "sample.npy")  # from another generator, so equal in distribution only
    assert samples.mean() == pytest.approx(iwae_dist.load(tiny_run).sample(1000, seed=0).mean().item(), abs=0.02)


def test_scores_equal_the_cpus_although_the_caller_enables_tf32():
    model, x = make_model(784, prior="mixture", latents=(16,)), sample_bits(8, 784)
    model.prior.log_std.data -= 3
    expected = model.log_likelihood(x, 500, seed=0)
    torch.set_float32_matmul_precision("high")
    try:
        torch.testing.assert_close(model.cuda().log_likelihood(x, 500, seed=0).cpu(), expected, atol=1e-2, rtol=0)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_largest_weights_of_full_size_chunks_equal_the_cpus():
    """A rare wrong weight can decide a score, and small chunks do not show it."""
    settings = {"network": "conv", "channels": 64, "context": True, "covariance": "full", "prior": "mixture"}
    model, x = make_model((1, 28, 28), latents=(32,), widths=(160,), **settings), sample_bits(3000, 784)
    key = rng.derive_keys(torch.arange(len(x)))
    sampler = ImportanceSampler(copy.deepcopy(model).cuda(), 5000, get_16_bit_precision(), len(x))
    sampler.compile(True, len(x))
    actual, index = sampler.sample_terms(x.cuda(), key.cuda()).sum(0).cpu().max(1, keepdim=True)
    densities = model.condition_on(x)
    expected = sample_log_weights(densities, sample_noise(densities, key, 1, index.int())).log_w()
    torch.testing.assert_close(actual, expected.detach(), atol=2, rtol=0)


def test_interleaved_runs_equal_runs_made_alone(tiny, tmp_path, run_on_gpu):
    run_cli(
        [
            "grid",
            "--config=reference",
            *to_flags(tiny),
            "--param=seed=0,1,2",
            "--param=optimizer.name=adam,muon",
            "--out",
            tmp_path,
        ],
        env=GPU,
    )
    jobs = {
        f"optimizer.name={name},seed={seed}": {"optimizer.name": name, "seed": seed}
        for name, seed in [("adam", 0), ("muon", 2)]
    }
    run_on_gpu(
        TRAIN_SCRIPT, [("reference", tiny | job | {"out": tmp_path / "alone" / name}) for name, job in jobs.items()]
    )
    for name in jobs:
        assert_captured(tmp_path / name)
        assert_same_run(tmp_path / name, tmp_path / "alone" / name)


@pytest.mark.parametrize(("method", "settings"), [("adaptive", {}), ("ais", {"ais_steps": 20})])
def test_likelihood_methods_equal_the_cpus(method, settings):
    model, x = make_model(784, latents=(6, 3)), sample_bits(16, 784)
    expected = model.log_likelihood(x, seed=0, method=method, **settings).mean()
    assert abs(model.cuda().log_likelihood(x, seed=0, method=method, **settings).mean().cpu() - expected) < 0.1
