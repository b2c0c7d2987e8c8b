"""One training step, as a function that updates tensors in place and never reads a value back from the device."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from iwae_dist import rng
from iwae_dist.checkpointing.checkpoint import Checkpoint
from iwae_dist.config import ObjectiveConfig
from iwae_dist.data.batches import Batch
from iwae_dist.data.examples import to_model_input
from iwae_dist.data.masking import is_nearly_complete_table, mask_random_cells
from iwae_dist.runtime import compilation
from iwae_dist.runtime.cuda_graph import CaptureError, capture_function
from iwae_dist.training.averaging import WeightAverage
from iwae_dist.training.job import Job
from iwae_dist.training.loss import Loss, Surrogate
from iwae_dist.training.optimizer import build_optimizers
from iwae_dist.training.schedules import get_kl_weight, get_learning_rate

INITIAL_LOSS_SCALE, LOSS_SCALE_GROWTH_INTERVAL = 2.0**16, 2000  # for fp16, as in torch's GradScaler
DDP_WARM_UP_STEPS = 11  # DDP reorders its sums after one step, and records timings, which cannot be captured, for ten


class Step:
    def __init__(self, job: Job) -> None:
        self.job, self.config, self.context, self.model = job, job.config, job.context, job.model
        device, self.uses_loss_scaling = job.context.device, job.precision == "fp16"
        self.optimizers = build_optimizers(*self.model.get_parameter_groups(), self.config.optimizer, job.precision)
        groups = {name: optimizer.parameters for name, optimizer in self.optimizers.items()}
        self.loss = Loss(Surrogate(self.model, job.bound), groups, job.precision)
        self.average = WeightAverage(groups.values(), self.config.train)
        self.ddp_loss: torch.nn.Module = self.loss
        self.lr, self.kl_weight = torch.zeros((), device=device), torch.ones((), device=device)
        self.loss_scale = torch.full((), INITIAL_LOSS_SCALE if self.uses_loss_scaling else 1.0, device=device)
        self.growth_count = torch.zeros((), device=device)  # finite steps since the loss scale last changed
        self.totals = torch.zeros(2, dtype=torch.float64, device=device)  # Loss's pair, until the loop collects it
        self.skip_counts = torch.zeros(2, device=device)  # steps skipped in total, and consecutively
        self.to_model_input, self.update = to_model_input, self._update
        self.masks_cells = is_nearly_complete_table(job.splits["train"])
        self.objectives = list(dict.fromkeys([self.config.objective.early, self.config.objective]))
        self.functions: list[Callable[..., None]] = [partial(self.run, objective) for objective in self.objectives]
        self.compile_skip_reason, self.capture_skip_reason = job.compile_skip_reason, job.capture_skip_reason

    def __call__(self, batch: Batch, step_index: int) -> None:
        config, progress_fraction = self.config, step_index / self.job.total_steps
        self.lr.fill_(get_learning_rate(config.optimizer, progress_fraction))
        if config.objective.kl_warmup:
            self.kl_weight.fill_(get_kl_weight(config.objective.kl_warmup, progress_fraction))
        if not self.model.is_builtin:  # dropout follows the step, so that a checkpoint needs no random state
            seed = rng.derive_seed(config.seed, "dropout", step_index, self.context.rank)
            rng.get_generator(self.context.device).manual_seed(seed)
        self.functions[0 if progress_fraction < config.objective.early_share else -1](*batch)

    def run(self, objective: ObjectiveConfig, values: Tensor, keys: Tensor, weight: Tensor) -> None:
        """The step itself. The CPU calls it, and a GPU replays it as a CUDA graph."""
        (pixel_key, latent_key), size = keys, self.job.micro_batch_size
        self.loss.zero_grad()
        # Compiled apart from the loss, or the compiler would binarize again for every sample.
        x = self.to_model_input(values, pixel_key, self.model.schema.binarize)
        x = mask_random_cells(x, pixel_key) if self.masks_cells else x
        totals = []
        for start in range(0, len(x), size):
            rows, is_last = slice(start, start + size), start + size >= len(x)
            with nullcontext() if is_last or self.ddp_loss is self.loss else self.ddp_loss.no_sync():  # type: ignore[operator]
                inputs = x[rows], latent_key[rows], weight[rows]
                loss, part_totals = self.ddp_loss(*inputs, objective, self.kl_weight, self.loss_scale)
                loss.backward()
            totals.append(part_totals.detach())
        with torch.no_grad():
            self.update([optimizer.parameters.weights.grad for optimizer in self.optimizers.values()], totals)

    def _update(self, grads: list[Any], totals: list[Tensor]) -> None:
        # DDP has averaged the ranks' gradients, so all ranks agree on whether to skip the step.
        factor = self.context.world_size / self.loss_scale
        is_finite = (sum([grad.square().sum() for grad in grads]) * factor**2).isfinite()
        update_mask = is_finite.float()
        for optimizer, grad in zip(self.optimizers.values(), grads, strict=True):
            optimizer.update((grad * factor).where(is_finite, 0), self.lr, update_mask)
        self.totals.add_(torch.where(is_finite, sum(totals[1:], totals[0]), 0))
        total, consecutive = self.skip_counts + (1 - update_mask)
        self.skip_counts.copy_(torch.stack([total, consecutive * (1 - update_mask)]))
        if self.uses_loss_scaling:
            self.growth_count.add_(1).mul_(update_mask).remainder_(LOSS_SCALE_GROWTH_INTERVAL)
            self.loss_scale.mul_(torch.where(is_finite, 1.0 + (self.growth_count == 0), 0.5))

    def warm_up(self, batch: Batch) -> None:
        """Compile, wrap in DDP and capture. No state changes."""
        state = self.get_mutable_tensors()
        saved_state = [tensor.clone() for tensor in state]
        self.loss_scale.fill_(1)  # a step that overflowed would update nothing, and so compare nothing
        self.lr.fill_(self.config.optimizer.lr)

        def run_steps(count: int) -> None:
            for function in self.functions * count:
                function(*batch)
                torch._foreach_copy_(self.get_mutable_tensors()[1:], saved_state[1:])  # a module may replace a buffer

        if not self.compile_skip_reason:  # before DDP, which would split the graph and cannot recover from a failure
            self._compile(partial(run_steps, 1))
        self.ddp_loss = self.context.wrap_ddp(self.loss)
        if self.ddp_loss is not self.loss:
            run_steps(1 if self.capture_skip_reason else DDP_WARM_UP_STEPS)
        if not self.capture_skip_reason:
            try:
                self.functions = [capture_function(f, batch, state, self.context) for f in self.functions]
            except CaptureError as error:
                self.capture_skip_reason = str(error)
                del self.ddp_loss  # its reducer may have stopped in the middle of a step
                self.ddp_loss = self.context.wrap_ddp(self.loss)
                run_steps(1)
        torch._foreach_copy_(self.get_mutable_tensors(), saved_state)

    def _compile(self, first_call: Callable[[], None]) -> None:
        compile_function = partial(compilation.compile_function, device=self.context.device)
        self.to_model_input, self.update = compile_function(to_model_input), compile_function(self._update)
        self.loss.forward = compile_function(self.loss.forward)  # type: ignore[method-assign]
        self.compile_skip_reason = self.context.gather_first(compilation.try_compilation(first_call))
        if self.compile_skip_reason:
            self.to_model_input, self.update = to_model_input, self._update
            del self.loss.forward

    def get_mutable_tensors(self) -> list[Tensor]:
        """Every tensor that `run` updates, with the loss scale first. Their addresses never change."""
        tensors = [self.loss_scale, self.growth_count, self.totals, self.skip_counts, *self.model.buffers()]
        for optimizer in self.optimizers.values():
            tensors += [optimizer.parameters.weights.detach(), *optimizer.state.values()]
        return tensors

    def get_state(self) -> dict[str, Tensor]:
        """Views of all that a checkpoint stores beside the model, by their names there."""
        tensors = {"step/skipped": self.skip_counts} | self.average.get_state()
        for optimizer in self.optimizers.values():
            for key, buffer in optimizer.state.items():
                parameters = optimizer.parameters
                views = parameters.unflatten(buffer) if buffer.ndim else dict.fromkeys(parameters.shapes, buffer)
                tensors |= {f"optimizer/{name}/{key}": view for name, view in views.items()}
        return tensors

    def get_scaler_state(self) -> dict[str, float]:
        state = {"scale": self.loss_scale, "_growth_tracker": self.growth_count} if self.uses_loss_scaling else {}
        return {key: tensor.item() for key, tensor in state.items()}

    def restore(self, checkpoint: Checkpoint) -> None:
        checkpoint.load_weights(self.model)
        for name, view in self.get_state().items():
            if name in checkpoint.tensors:  # format 1 has no Adam state before the first step
                view.copy_(checkpoint.tensors[name])
        if (scaler := checkpoint.header["scaler"]) and self.uses_loss_scaling:
            self.loss_scale.fill_(scaler["scale"])
            self.growth_count.fill_(scaler["_growth_tracker"])
