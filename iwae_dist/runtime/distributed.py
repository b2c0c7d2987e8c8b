"""The processes of one job: Accelerate's set-up, the few collectives that the project uses, and stop requests."""

import atexit
import copy
import os
import re
import secrets
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather, gather_object
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from iwae_dist.errors import StopRequested, UserError, format_error
from iwae_dist.runtime import launcher
from iwae_dist.runtime.cpu import configure_cpu_runtime
from iwae_dist.runtime.precision import disable_tf32, resolve_precision

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
JOB_LOCK = threading.RLock()  # jobs use torch's global generator and settings, so threads run them in turn


class DistributedContext:
    def __init__(self) -> None:
        self.device = launcher.select_device()
        is_cpu = self.device.type == "cpu"
        if not is_cpu:
            torch.cuda.set_device(self.device)
        _init_process_group("gloo" if is_cpu else "nccl")
        # Unlike an Accelerator, this fixes no precision for the life of the process.
        self.state = PartialState(cpu=is_cpu)
        self.rank: int = self.state.process_index
        self.world_size: int = self.state.num_processes
        self.device_name = "cpu" if is_cpu else torch.cuda.get_device_name(self.device)
        self.is_main = self.rank == 0
        if is_cpu:
            launcher.set_thread_count()
        if self.world_size > 1:
            _register_exit_delay()
        self._has_group = dist.is_initialized()
        self._stop = SimpleNamespace(is_requested=False)  # shared with the copies from `isolate`
        self._launcher_pid = os.getppid() if launcher.is_launched() else None
        expected_size = int(os.environ.get("WORLD_SIZE") or launcher.get_launcher_option("num_processes") or 1)
        if expected_size > self.world_size:
            raise UserError(
                f"{expected_size} processes were requested, but the world size is {self.world_size}; add --multi_gpu "
                "to `accelerate launch` and drop --cpu (without GPUs, that starts CPU ranks)"
            )

    def describe(self) -> str:
        return f"{self.world_size} process{'es' if self.world_size > 1 else ''} on {self.device_name}"

    def isolate(self) -> "DistributedContext":
        """This rank as a job of its own, which makes no collectives. It shares the stop requests."""
        context = copy.copy(self)
        context.rank, context.world_size, context.is_main, context._has_group = 0, 1, True, False
        return context

    def create_store(self) -> dist.Store:
        """An empty key-value store that all ranks share. Unlike a collective, it lets each work at its own pace."""
        if self.world_size == 1:
            return dist.HashStore()
        return dist.PrefixStore(self.run_on_main(secrets.token_hex), dist.distributed_c10d._get_default_store())

    def resolve_precision(self, requested: str) -> str:
        precision = resolve_precision(launcher.apply_launcher_precision(requested), self.device)
        if len(set(precisions := self._gather_objects(precision))) > 1:
            raise UserError(f"the ranks have different precisions ({', '.join(precisions)}); set --train.precision")
        return precision

    def wrap_ddp(self, module: nn.Module) -> nn.Module:
        """`module` itself in a process that has no group."""
        if not self._has_group:
            return module
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch 2.14 renames broadcast_buffers
            return DistributedDataParallel(module, broadcast_buffers=False, gradient_as_bucket_view=True)

    def gather(self, tensor: Tensor) -> Tensor:
        """(...) on each rank -> (world_size, ...) on all."""
        return gather(tensor[None].contiguous()) if self.world_size > 1 else tensor[None]

    def _gather_objects[T](self, value: T) -> list[T]:
        return gather_object([value]) if self.world_size > 1 else [value]

    def gather_first[T](self, value: T | None) -> T | None:
        """The lowest rank's `value` that is not None, on every rank."""
        return next((other for other in self._gather_objects(value) if other is not None), None)

    def require_equal(self, name: str, value: Any) -> None:
        if any(other != value for other in self._gather_objects(value)):
            raise UserError(f"the ranks disagree on {name}")

    def broadcast(self, tensors: list[Tensor]) -> None:
        """Overwrite `tensors` with rank 0's."""
        for tensor in tensors if self.world_size > 1 else []:
            dist.broadcast(tensor, 0)

    def run_on_main[T](self, action: Callable[[], T]) -> T:
        """Run on rank 0 alone. Every rank gets the result, or the error."""
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = action()
            except (UserError, StopRequested) as error:
                outcome[1] = error
        result, failure = broadcast_object_list(outcome) if self.world_size > 1 else outcome
        if failure:
            raise failure
        return result

    def request_stop(self, *_: Any) -> None:
        self._stop.is_requested = True

    @property
    def stop_requested(self) -> bool:
        """For this rank alone. A launcher that died of a signal without forwarding it counts too."""
        return self._stop.is_requested or self._launcher_pid not in (None, os.getppid())

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Signals set `stop_requested`. A second one changes nothing, because launchers send two for one Ctrl-C."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, self.request_stop) for number in STOP_SIGNALS if is_main_thread}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


@contextmanager
def init_distributed() -> Iterator[DistributedContext]:
    with JOB_LOCK, configure_cpu_runtime(), disable_tf32():
        try:
            context = DistributedContext()
            with _use_side_stream(context.device):
                yield context
            context.state.wait_for_everyone()  # a rank that left early could cut off another's last collective
        except RuntimeError as error:
            # Under torch 2.11, NCCL raises DistError; the backend of 2.16 may raise a plain RuntimeError.
            if re.search(r"\bnccl", str(error), re.I):
                raise UserError(f"NCCL failed: {format_error(error)}") from error
            if isinstance(error, dist.DistError) or re.search(r"gloo.*(peer|pipe)", str(error), re.I | re.S):
                raise UserError(f"lost contact with another rank; see its output ({format_error(error)})") from error
            raise


@contextmanager
def _use_side_stream(device: torch.device) -> Iterator[None]:
    """CUDA cannot capture the default stream, and DDP must be constructed on the stream that is captured."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()


@cache
def _register_exit_delay() -> None:
    """gloo's threads free a collective's tensors after it returns, and abort if Python is shutting down by then.

    They outlive destroy_process_group and cannot be joined, so a script that ends at once must wait for them.
    """
    atexit.register(time.sleep, 0.2)


def _init_process_group(backend: str) -> None:
    """Give each attempt of --max_restarts its own keys; the last attempt's addresses would hang it."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    if attempt and int(os.environ["WORLD_SIZE"]) > 1 and not dist.is_initialized():
        store, rank, world_size = next(dist.rendezvous("env://"))
        dist.init_process_group(backend, store=dist.PrefixStore(attempt, store), rank=rank, world_size=world_size)
