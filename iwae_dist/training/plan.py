"""The size of a run, and how its step runs: in how many micro-batches, and whether it is compiled and captured."""

import math

import torch

from iwae_dist.config import Config
from iwae_dist.data.schema import Schema
from iwae_dist.errors import UserError
from iwae_dist.model.cost import measure_cost
from iwae_dist.model.iwae import IWAE
from iwae_dist.options import apply_options
from iwae_dist.runtime import compilation
from iwae_dist.runtime.memory import get_memory_budget

BYTES_PER_PARAMETER = 128  # weights, gradient, moments, the best weights, and their copies in an update or a checkpoint
BYTES_PER_ACTIVATION = 4  # for each value that `measure_cost` counts; autograd keeps only some of them
LIVE_VALIDATION_TENSORS = 6  # of the largest size, at one time
AUTO_EPOCHS, MIN_AUTO_STEPS, MAX_AUTO_STEPS, MAX_AUTO_LATENTS = 250, 400, 4000, 16
BASE_AUTO_STEPS, ROWS_PER_AUTO_STEP = 600, 20  # a larger table gets more steps, but fewer epochs
MIN_AUTO_BATCH_SIZE, MIN_AUTO_STEPS_PER_EPOCH = 64, 16
STEP_OPERATION_FACTOR = 3  # the forward pass, the backward pass and the update, over the forward pass


def size_config(config: Config, row_count: int, schema: Schema, has_architecture: bool) -> Config:
    """Apply `auto_size`. The result has it off, so that a stored config means the same sizes."""
    if not config.auto_size:
        return config
    if schema.columns:
        sizes = _choose_table_sizes(config, row_count, schema, has_architecture)
    else:  # a preset's batch would give a small set too few steps
        batch_size = max(MIN_AUTO_BATCH_SIZE, row_count // MIN_AUTO_STEPS_PER_EPOCH)
        sizes = {"train.batch_size": min(config.train.batch_size, batch_size)}
    sizes = {key: value for key, value in sizes.items() if key not in config.explicit_keys}
    return apply_options(config, sizes | {"auto_size": False}, is_explicit=False)


def _choose_table_sizes(config: Config, row_count: int, schema: Schema, has_architecture: bool) -> dict[str, int]:
    batch_size = (
        config.train.batch_size if "train.batch_size" in config.explicit_keys else 128 if row_count < 20_000 else 256
    )
    step_count = min(AUTO_EPOCHS * row_count / batch_size, BASE_AUTO_STEPS + row_count / ROWS_PER_AUTO_STEP)
    step_count = min(MAX_AUTO_STEPS, max(MIN_AUTO_STEPS, step_count))
    sizes = {"train.batch_size": batch_size, "train.epochs": math.ceil(step_count / math.ceil(row_count / batch_size))}
    if not has_architecture:
        sizes["model.latents"] = min(MAX_AUTO_LATENTS, max(2, math.prod(schema.shape)))
    return sizes


def check_parameter_memory(model: IWAE, device: torch.device) -> None:
    """`model` may be on the meta device."""
    parameter_count = sum(weight.numel() for weight in model.parameters())
    if BYTES_PER_PARAMETER * parameter_count > get_memory_budget(device):
        raise UserError(
            f"examples of shape {model.shape} give a model of {parameter_count:,} parameters, whose training needs "
            f"{BYTES_PER_PARAMETER * parameter_count / 1e9:.0f} GB of the {get_memory_budget(device) / 1e9:.0f} "
            "available; use smaller examples or lower model.widths"
        )


def get_micro_batch_size(model: IWAE, config: Config, batch_size: int) -> int:
    """The largest equal part of this rank's `batch_size` examples whose activations fit the device."""
    parameter_bytes = BYTES_PER_PARAMETER * sum(weight.numel() for weight in model.parameters())
    available = get_memory_budget(model.device) - parameter_bytes
    example_bytes = BYTES_PER_ACTIVATION * measure_cost(model).count_values(1, config.objective.sample_count)
    if example_bytes > available:
        raise UserError(
            f"a step needs {example_bytes / 1e9:.0f} GB for one example, and {available / 1e9:.0f} are available; "
            "lower objective.k or model.widths"
        )
    count = math.ceil(batch_size / (available // example_bytes))
    if count > 1 and model.has_batch_norm:
        raise UserError(
            f"a step needs {batch_size * example_bytes / 1e9:.0f} GB, and batch norm rules out micro-batches; "
            "lower train.batch_size or objective.k"
        )
    return math.ceil(batch_size / count)


def estimate_run_bytes(model: IWAE, config: Config, batch_size: int) -> float:
    """What a run holds between its steps, without its data: a CUDA graph and a stream each keep their activations."""
    cost, parameter_count = measure_cost(model), sum(weight.numel() for weight in model.parameters())
    value_count = cost.count_values(batch_size, config.objective.sample_count + config.objective.early.sample_count)
    value_count += cost.largest_per_sample * config.data.validation * config.eval.validation_k * LIVE_VALIDATION_TENSORS
    return BYTES_PER_PARAMETER * parameter_count + BYTES_PER_ACTIVATION * value_count


def get_compile_skip_reason(model: IWAE, config: Config, batch_size: int, step_count: int) -> str | None:
    cost, objective = measure_cost(model), config.objective
    k = objective.early_share * objective.early.sample_count + (1 - objective.early_share) * objective.sample_count
    variant_count = 2 if objective.early_share else 1  # each is compiled
    workload = compilation.Workload(
        step_count / variant_count,
        STEP_OPERATION_FACTOR * cost.operation_count,
        STEP_OPERATION_FACTOR * cost.count_values(batch_size, round(k)),
    )
    return compilation.get_compile_skip_reason(config.train.compile, model.device, workload)


def get_capture_skip_reason(model: IWAE, capture_mode: str | bool) -> str | None:
    """The reason not to replay the step as a CUDA graph, or None to capture it."""
    if model.device.type != "cuda":
        if capture_mode is True:
            raise UserError("train.cuda_graph is true, but the device is the CPU")
        return "no GPU"
    if capture_mode == "auto":
        return None if model.is_builtin else "a user's modules are captured with train.cuda_graph true only"
    return None if capture_mode else "train.cuda_graph is false"
