"""Whether torch.compile pays for a job, and the options that it gets."""

import os
import shutil
import sysconfig
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from iwae_dist.errors import UserError, summarize_error


class Workload(NamedTuple):
    """A function that a job calls many times, as the eager mode runs it."""

    call_count: float
    operation_count: float  # in one call
    value_count: float  # written by those operations


# Seconds that compilation saves for each operation and for each value written. On a GPU, the baseline is a CUDA graph.
SECONDS_SAVED = {"cpu": (4e-6, 1e-10), "cuda": (1.2e-6, 3e-12)}
COMPILE_SECONDS, COMPILE_SECONDS_PER_OPERATION = 5, 0.03  # with an empty cache
INDUCTOR_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"cpp.use_decompose_tanh": True},  # Inductor's own tanh is 3x slower than the one that it builds from exp
    "cuda": {"combo_kernels": True},  # one launch for independent small kernels
}
# See "Compiled evaluation" in docs/performance.md. The cause is unknown, so no model is exempt.
GPU_EVALUATION_REASON = "evaluation is not compiled on a GPU, where compiled code has given wrong likelihoods"


def find_missing_tool(device: torch.device) -> str | None:
    """What Inductor and Triton need to build kernels, and this machine lacks."""
    if not shutil.which(os.environ.get("CXX", "g++")):
        return "no C++ compiler"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "no Python.h; install python3-dev"
    if device.type == "cuda" and not find_spec("triton"):
        return "no triton"
    return None


def get_compile_skip_reason(compile_mode: str | bool, device: torch.device, workload: Workload) -> str | None:
    """The reason to run `workload` eagerly, or None to compile it."""
    if not compile_mode:
        return "train.compile is false"
    if compile_mode == "auto":
        per_operation, per_value = SECONDS_SAVED.get(device.type, (0, 0))
        saved = workload.call_count * (workload.operation_count * per_operation + workload.value_count * per_value)
        if saved < COMPILE_SECONDS + COMPILE_SECONDS_PER_OPERATION * workload.operation_count:
            return "too short to repay compilation"
    missing = find_missing_tool(device)
    if missing and compile_mode != "auto":
        raise UserError(f"train.compile is true, but there is {missing}")
    return missing


def get_evaluation_skip_reason(compile_mode: str | bool, device: torch.device, workload: Workload) -> str | None:
    """As `get_compile_skip_reason`, for a function whose output is reported as a likelihood."""
    return GPU_EVALUATION_REASON if device.type == "cuda" else get_compile_skip_reason(compile_mode, device, workload)


def compile_function[Function: Callable[..., Any]](function: Function, device: torch.device) -> Function:
    """With `fullgraph`, Dynamo raises where it would run eagerly in silence, as it does past its recompile limit."""
    options = INDUCTOR_OPTIONS[device.type]
    return cast(Function, torch.compile(function, fullgraph=True, dynamic=False, options=options))


def try_compilation(first_call: Callable[[], Any]) -> str | None:
    """Make a compiled function's first call. Returns the reason if it does not compile."""
    dynamo = torch._dynamo
    try:
        # Each model and shape in a process is one more variant of the same few functions.
        with dynamo.config.patch(recompile_limit=dynamo.config.accumulated_recompile_limit):
            first_call()
    except (dynamo.exc.TorchDynamoException, dynamo.exc.FailOnRecompileLimitHit) as error:
        return f"compilation failed: {summarize_error(error)}"
    return None
