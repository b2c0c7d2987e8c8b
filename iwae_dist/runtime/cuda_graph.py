"""A function that only updates tensors in place, replayed as one CUDA graph."""

import gc
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from iwae_dist import rng
from iwae_dist.errors import summarize_error
from iwae_dist.runtime.distributed import DistributedContext

# Relative to a call's change of each tensor. Atomic additions make even two direct calls differ slightly.
REPLAY_TOLERANCE = 0.05


class CaptureError(Exception):
    """Raised on every rank, with the reason to run uncaptured."""


class CapturedFunction:
    """`function(*tensors)`, for tensors of fixed shapes. The current stream must not be the default one."""

    def __init__(self, function: Callable[..., None], inputs: Sequence[Tensor]) -> None:
        self.static_inputs = [tensor.clone() for tensor in inputs]
        self.graph = torch.cuda.CUDAGraph()
        generator = rng.get_generator(inputs[0].device)
        uncaptured_state = generator.clone_state()
        gc.collect()  # collecting an earlier run's graph in the middle of this capture would invalidate it
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # the graph allocates from a pool of its own
        # With thread_local, NCCL's watchdog and the caller's other threads may keep using CUDA.
        self.graph.capture_begin(capture_error_mode="thread_local")
        try:
            function(*self.static_inputs)
            self.graph.capture_end()
        except RuntimeError:
            with suppress(RuntimeError):
                self.graph.capture_end()
            generator.graphsafe_set_state(uncaptured_state)  # a failed capture leaves the generator unusable
            raise

    def __call__(self, *inputs: Tensor) -> None:
        torch._foreach_copy_(self.static_inputs, inputs)
        self.graph.replay()


def capture_function(
    function: Callable[..., None], inputs: Sequence[Tensor], state: list[Tensor], context: DistributedContext
) -> CapturedFunction:
    """Capture `function`, and compare one replay with one direct call. `state` lists every tensor that it updates."""
    initial_state, reason = [tensor.clone() for tensor in state], None

    def compute_changes(call: Callable[..., None]) -> list[Tensor]:
        with rng.fork_generator(0, context.device):
            call(*inputs)
        pairs = zip(state, initial_state, strict=True)  # a model's buffers may be boolean or infinite
        changes = [(new.double() - old.double()).masked_fill(new == old, 0) for new, old in pairs]
        torch._foreach_copy_(state, initial_state)
        return changes

    expected_changes = compute_changes(function)
    try:
        captured = CapturedFunction(function, inputs)
    except RuntimeError as error:
        reason = f"capture failed: {summarize_error(error)}"
    # Before the replay, whose all-reduce would wait for a rank that has no graph.
    if reason := context.gather_first(reason):
        raise CaptureError(reason)
    pairs = zip(compute_changes(captured), expected_changes, strict=True)
    is_equal = all((actual - expected).norm() <= REPLAY_TOLERANCE * expected.norm() for actual, expected in pairs)
    if reason := context.gather_first(None if is_equal else "a replay differs from a direct call"):
        raise CaptureError(reason)
    return captured
