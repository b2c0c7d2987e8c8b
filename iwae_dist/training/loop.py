"""The training loop: steps, validation after each epoch, timed checkpoints, and the final test."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from torch import Tensor

from iwae_dist.checkpointing.checkpoint import Checkpoint
from iwae_dist.config import EvalConfig
from iwae_dist.errors import StopRequested, UserError
from iwae_dist.evaluation.evaluator import Evaluator
from iwae_dist.tracking.console import Console
from iwae_dist.tracking.recorder import Recorder
from iwae_dist.training.job import Job
from iwae_dist.training.progress import Progress
from iwae_dist.training.schedules import get_learning_rate
from iwae_dist.training.step import Step

POLL_SECONDS = 0.5
MAX_CONSECUTIVE_SKIPS = 50  # fp16's loss scale needs up to a few dozen to find its range


class Trainer:
    def __init__(self, job: Job, recorder: Recorder | None, checkpoint: Checkpoint | None) -> None:
        """Without a recorder, the run leaves no trace outside memory."""
        self.job, self.config, self.context, self.recorder = job, job.config, job.context, recorder
        self.console, start = recorder.console if recorder else Console(silent=True), time.perf_counter()
        if not job.model.is_builtin:  # each rank has built the user's modules for itself
            self.context.broadcast(list(job.model.state_dict().values()))
        self.step, self.progress = Step(job), Progress()
        self.best_weights: dict[str, Tensor] = {}
        if checkpoint:
            self.step.restore(checkpoint)
            self.progress, self.best_weights = Progress(**checkpoint.header["progress"]), checkpoint.get_group("best")
        self._record(lambda recorder: recorder.start(self.progress.history, self.progress.step, job.total_steps))
        self.validator = Evaluator(
            job.model,
            [job.splits["validation"]],
            EvalConfig(self.config.eval.validation_k),
            job.precision,
            job.context,
            is_test=False,
        )
        if self.progress.step < job.total_steps:
            self.step.warm_up(next(job.batches.iterate_batches(self.progress.step)))
            self.validator.warm_up("auto" if self.config.train.compile else False, self.config.train.epochs)
            self._report_fallbacks()
        if job.header["parent"] and not checkpoint and math.isfinite(nll := self.validator().nll):
            self.progress.initial, self.best_weights = {"epoch": 0, "validation_nll": nll}, self._copy_weights()
        self.poll_time = self.save_time = time.perf_counter()
        self.progress.seconds += self.poll_time - start
        self.progress.warm_up_seconds += self.poll_time - start
        self.poll_step, self.poll_interval = self.progress.step, 1
        self.timing: tuple[float, float, float] | None = None  # of this start: examples, first and last step's time

    def iterate_steps(self) -> Iterator[None]:
        """Train, and yield after each step and each validation, so that the caller controls the pace."""
        progress, batches = self.progress, self.job.batches
        self.poll_time = time.perf_counter()  # the caller may have warmed up other runs meanwhile
        self.timing = (0, self.poll_time, self.poll_time)
        try:
            while self._has_epochs_left():
                if progress.step < (progress.epoch + 1) * batches.steps_per_epoch:  # else only validation is left
                    for batch in batches.iterate_batches(progress.step):
                        self.step(batch, progress.step)
                        progress.step += 1
                        if progress.step >= self.poll_step + self.poll_interval:
                            self.poll()
                        yield
                self.validate()
                yield
        except StopRequested:
            self.save()
            raise
        start = time.perf_counter()
        self.save()
        progress.seconds += time.perf_counter() - start

    def poll(self) -> None:
        """Wait for the queued steps, and collect their totals. All ranks decide alike, by rank 0's clock."""
        progress, step = self.progress, self.step
        consecutive_skips = int(step.skip_counts[1])
        now = time.perf_counter()
        row = [*step.totals.tolist(), self.context.stop_requested, now - self.poll_time, now - self.save_time]
        table = self.context.gather(step.totals.new_tensor(row)).cpu()
        (bound_sum, examples, stops), (seconds, unsaved_seconds) = table[:, :3].sum(0).tolist(), table[0, 3:].tolist()
        step.totals.zero_()
        progress.bound_sum += bound_sum
        progress.examples += examples
        progress.seconds += seconds
        progress.epoch_seconds += seconds
        if step_count := progress.step - self.poll_step:
            self.poll_interval = max(1, min(int(step_count * POLL_SECONDS / seconds), 2 * self.poll_interval))
        self.poll_time, self.poll_step = now, progress.step
        if self.timing and step_count:
            self.timing = (self.timing[0] + examples, self.timing[1], now)
        self.console.advance(step_count)
        if consecutive_skips >= MAX_CONSECUTIVE_SKIPS:
            raise self._build_divergence_error(
                f"the loss or gradient was not finite for {consecutive_skips} steps in a row"
            )
        if stops:
            raise StopRequested(f"stopped at step {progress.step} of {self.job.total_steps}")
        # Weights that give no finite step must not displace good checkpoints.
        if unsaved_seconds >= self.config.checkpoint.every_seconds and step_count and not consecutive_skips:
            self.save()
            self._record(Recorder.publish)
            self.save_time = time.perf_counter()

    def validate(self) -> None:
        if not self.job.model.is_builtin:  # batch norm's running statistics differ between ranks
            self.context.broadcast(list(self.job.model.buffers()))
        progress, average, epoch = self.progress, self.step.average, self.progress.epoch + 1
        # Before the poll, so that the host queues this work while a GPU is still busy with the steps.
        # The poll raises StopRequested again, once it has collected the totals.
        with suppress(StopRequested), average.use_average(epoch):
            evaluation = self.validator()
        self.poll()
        if not math.isfinite(evaluation.nll):
            raise self._build_divergence_error("the validation NLL is not finite")
        row = {
            "epoch": epoch,
            "step": progress.step,
            "train_bound": progress.bound_sum / progress.examples if progress.examples else None,
            "validation_nll": evaluation.nll,
            **evaluation.diagnostics,
            "learning_rate": get_learning_rate(self.config.optimizer, (progress.step - 1) / self.job.total_steps),
            "skipped_steps": int(self.step.skip_counts[0]),
            "images_per_second": len(self.job.splits["train"]) / progress.epoch_seconds,
            "seconds": progress.seconds,
        }
        if evaluation.nll < progress.best.get("validation_nll", math.inf):
            with average.use_average(epoch):
                self.best_weights = self._copy_weights()
        average.add_epoch(epoch)
        progress.history.append(row)
        progress.bound_sum = progress.examples = progress.epoch_seconds = 0.0
        self._record(lambda recorder: recorder.record_epoch(row))

    def save(self) -> None:
        if not all(weights.isfinite().all() for weights in self.step.loss.parameters()):
            raise self._build_divergence_error("the weights are not finite")
        self._record(lambda recorder: recorder.save_checkpoint(self._get_state(), self.get_best_model()))

    def test(self) -> dict[str, Any]:
        """Score the test set, once. Only validation_nll selects best_weights."""
        job, progress = self.job, self.progress
        job.model.load_state_dict(self.best_weights)
        evaluator = Evaluator(job.model, [job.splits["test"]], self.config.eval, job.precision, job.context)
        self.console.start_bar("test", 0, len(job.splits["test"]))
        evaluator.warm_up(self.config.train.compile)
        steady_seconds = progress.seconds - progress.warm_up_seconds
        evaluation = evaluator(advance=self.console.advance)
        results = evaluator.build_results(evaluation) | {
            "train_examples": len(job.splits["train"]),
            "validation_examples": len(job.splits["validation"]),
            **{
                key: job.header["split"].get(key)
                for key in ("is_held_out", "test_rows_in_training", "constant_dimensions")
            },
            "parent": job.header["parent"] and job.header["parent"]["source"],
            "epochs": progress.epoch,
            "best_epoch": progress.best["epoch"],
            "validation_nll": progress.best["validation_nll"],
            "validation_diverged": progress.has_diverged,
            "skipped_steps": int(self.step.skip_counts[0]),
            "compiled": self.step.compile_skip_reason is None,
            "cuda_graph": self.step.capture_skip_reason is None,
            "train_images_per_second": progress.epoch * len(job.splits["train"]) / steady_seconds,
            "train_seconds": progress.seconds,
        }
        self._record(lambda recorder: recorder.finish(self.get_best_model(results), results, evaluation.log_likelihood))
        return results

    def _record(self, action: Callable[[Recorder], None]) -> None:
        if recorder := self.recorder:
            self.context.run_on_main(lambda: action(recorder))

    def _has_epochs_left(self) -> bool:
        progress, train = self.progress, self.config.train
        stale_epochs = progress.epoch - progress.best.get("epoch", 0)
        return progress.epoch < train.epochs and not 0 < train.early_stopping * train.epochs <= stale_epochs

    def _copy_weights(self) -> dict[str, Tensor]:
        return {name: weight.clone() for name, weight in self.job.model.state_dict().items()}

    def _report_fallbacks(self) -> None:
        job, step = self.job, self.step
        if step.compile_skip_reason != job.compile_skip_reason:
            self.console.log_message(f"continuing in eager mode; {step.compile_skip_reason}")
        if step.capture_skip_reason != job.capture_skip_reason:
            self.console.log_message(f"continuing without a CUDA graph; {step.capture_skip_reason}")

    def _get_state(self) -> Checkpoint:
        progress = self.progress
        header = self.job.header | {"metrics": progress.history[-1] if progress.history else {}}
        best = {f"best/{name}": weight for name, weight in self.best_weights.items()}
        return Checkpoint(
            header | {"progress": asdict(progress), "scaler": self.step.get_scaler_state()},
            self.job.model.state_dict() | self.step.get_state() | best,
            self.job.schema,
        )

    def get_best_model(self, results: dict[str, Any] | None = None) -> Checkpoint:
        header = self.job.header | {"metrics": results or self.progress.best}
        return Checkpoint(header, self.best_weights or self.job.model.state_dict(), self.job.schema)

    def _build_divergence_error(self, symptom: str) -> UserError:
        return UserError(
            f"training diverged by step {self.progress.step}: {symptom}. Earlier checkpoints are unchanged; "
            "try a lower --optimizer.lr with another --out"
        )
