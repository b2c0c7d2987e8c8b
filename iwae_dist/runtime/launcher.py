"""What the launcher asked for, and the device that this process uses."""

import os
import sys
import warnings
from itertools import pairwise

import psutil
import torch

from iwae_dist.errors import UserError, format_error
from iwae_dist.runtime.precision import DTYPES


def is_launched() -> bool:
    return "ACCELERATE_MIXED_PRECISION" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ


def get_launcher_option(name: str) -> str | None:
    """From the command line of `accelerate launch`, for what it does not put in the environment."""
    arguments = psutil.Process(os.getppid()).cmdline() if is_launched() else []
    if not any("accelerate" in argument for argument in arguments[:3]):
        return None
    arguments = arguments[: len(arguments) - len(sys.argv) + 1]  # the rest is this program's own
    words = [word for argument in arguments for word in argument.split("=", 1)]
    return {flag.replace("-", "_"): value for flag, value in pairwise(words)}.get(f"__{name}")


def get_launcher_variable(name: str) -> str | None:
    """From the environment in which the launcher itself was started, since it overwrites some variables."""
    try:
        return (psutil.Process(os.getppid()).environ() if is_launched() else os.environ).get(name)
    except psutil.Error:
        return None


def apply_launcher_precision(requested: str) -> str:
    """`train.precision`, with `auto` replaced by the launcher's --mixed_precision if it has one."""
    launcher_precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if requested != "auto":
        return requested
    if launcher_precision == "no":  # exported both when it was requested and when nothing was
        return "fp32" if get_launcher_option("mixed_precision") == "no" else "auto"
    if launcher_precision not in DTYPES:
        raise UserError(f"--mixed_precision {launcher_precision} is unsupported; use bf16, fp16 or no")
    return launcher_precision


def count_gpus() -> int:
    """The GPUs to use: 0 on a machine without any, or under ACCELERATE_USE_CPU."""
    name = "ACCELERATE_USE_CPU"
    if any(str(value).lower() in ("1", "true", "yes") for value in (os.environ.get(name), get_launcher_variable(name))):
        return 0
    with warnings.catch_warnings(record=True, action="always") as caught:
        gpu_count, is_available = torch.cuda.device_count(), torch.cuda.is_available()
    if gpu_count and not is_available:  # NVML counts the GPUs even where the driver cannot run this build of torch
        cause = format_error(caught[0].message) if caught else "the driver is probably too old"  # type: ignore[arg-type]
        raise UserError(
            f"torch {torch.__version__} cannot use this machine's {gpu_count} GPUs ({cause}); install a driver that "
            f"supports CUDA {torch.version.cuda} or a torch build for this driver, or set {name}=true"
        )
    return gpu_count


def select_device() -> torch.device:
    gpu_count, local_size = count_gpus(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not gpu_count:
        return torch.device("cpu")
    if local_size > gpu_count:
        raise UserError(
            f"{local_size} processes were started on a node with {gpu_count} visible GPUs; lower --num_processes, "
            "or set ACCELERATE_USE_CPU=true for CPU ranks"
        )
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))


def set_thread_count() -> None:
    """Launchers give each process one thread, which suits a GPU. Unless the user asked for that, use all the cores."""
    if not is_launched() or torch.get_num_threads() > 1 or get_launcher_option("num_cpu_threads_per_process"):
        return
    if not get_launcher_variable("OMP_NUM_THREADS"):
        core_count = psutil.cpu_count(logical=False) or 1
        if sys.platform == "linux":  # a scheduler may have granted fewer
            core_count = min(core_count, len(os.sched_getaffinity(0)))
        torch.set_num_threads(max(1, core_count // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


if __name__ == "__main__":  # for launch/train.sh
    try:
        print(count_gpus())
    except UserError as error:
        print(f"iwae-dist: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
