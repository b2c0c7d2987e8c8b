"""How much memory a job may plan to use."""

import os
import resource
from contextlib import suppress
from pathlib import Path

import psutil
import torch

MEMORY_FRACTION = 0.5
CPU = torch.device("cpu")


def get_memory_budget(device: torch.device = CPU) -> float:
    """In bytes. It follows the capacity and not the free memory, so that a resumed run computes alike."""
    if device.type == "cuda":
        return MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory
    capacity = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # a container's limit, where there is one
        capacity = min(capacity, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    capacity //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    for limit, _ in map(resource.getrlimit, (resource.RLIMIT_AS, resource.RLIMIT_DATA)):
        capacity = capacity if limit == resource.RLIM_INFINITY else min(capacity, limit)
    return MEMORY_FRACTION * capacity
