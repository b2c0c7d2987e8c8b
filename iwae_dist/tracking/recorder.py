"""Rank 0's record of a run: the run directory first, then the console and wandb."""

from typing import Any

import numpy as np
from torch import Tensor

from iwae_dist.atomic_io import open_atomic, write_atomic, write_json
from iwae_dist.checkpointing import wandb_client
from iwae_dist.checkpointing.checkpoint import Checkpoint, write_checkpoint
from iwae_dist.checkpointing.run_directory import RunDirectory
from iwae_dist.config import Config
from iwae_dist.data.examples import Examples
from iwae_dist.data.schema import is_image
from iwae_dist.model.iwae import IWAE
from iwae_dist.tracking.console import Console
from iwae_dist.tracking.images import render_run_images
from iwae_dist.tracking.wandb_destination import resolve_destination
from iwae_dist.tracking.wandb_run import BackgroundRun


class Recorder:
    def __init__(
        self, config: Config, directory: RunDirectory, console: Console, model: IWAE, validation: Examples
    ) -> None:
        self.config, self.directory, self.console = config, directory, console
        self.model, self.validation = model, validation
        self.wandb_mode, self.wandb_identity = "disabled", dict[str, Any]()
        self.wandb = BackgroundRun(directory, console)

    def resolve_wandb_settings(self, group: str | None) -> None:
        self.wandb_mode = wandb_client.resolve_mode(self.config.wandb.mode)
        self.config, self.wandb_identity = resolve_destination(self.config, self.directory, self.wandb_mode, group)

    def claim_directory(self, identity: dict[str, Any]) -> None:
        has_public_images = self.validation.source.is_builtin
        self.directory.claim(self.config, self.wandb_identity | identity | {"has_public_images": has_public_images})

    def start(self, history: list[dict[str, Any]], step: int, total_steps: int) -> None:
        self.directory.write_history(history)  # rows from after the checkpoint are about to be computed again
        if step:
            self.console.log_message(f"continuing from step {step} of {total_steps}")
        self.wandb.start(self.wandb_mode, list(history))
        self.console.start_bar("train", step, total_steps)

    def record_epoch(self, row: dict[str, Any]) -> None:
        self.directory.append_history(row)
        self.console.log_epoch(row, self.config.train.epochs)
        self.wandb.call(lambda run: run.log_epoch(row))

    def save_checkpoint(self, state: Checkpoint, best: Checkpoint) -> None:
        self.directory.add_checkpoint(state, state.header["progress"]["step"], self.config.checkpoint.keep)
        write_checkpoint(self.directory.model_file, best)

    def publish(self) -> None:
        """The slow part of saving, which a job that has been asked to stop leaves out."""
        self._write_images()
        self.wandb.call(lambda run: run.log_checkpoint())

    def finish(self, best: Checkpoint, results: dict[str, Any], scores: Tensor) -> None:
        write_checkpoint(self.directory.model_file, best)
        with open_atomic(self.directory.scores_file) as file:
            np.save(file, scores.numpy())
        self._write_images()
        write_json(self.directory.results_file, results)  # last, because it marks the run as finished
        self.wandb.call(lambda run: run.log_results(results))
        self.console.log_results(results)
        samples = f", samples {self.directory.image_files['samples']}" if is_image(self.model.shape) else ""
        self.console.log_message(f"model {self.directory.model_file}{samples}")

    def _write_images(self) -> None:
        if is_image(self.model.shape):
            for name, png in render_run_images(self.model, self.validation).items():
                write_atomic(self.directory.image_files[name], png)

    def __enter__(self) -> None:
        pass

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self.console.close()
        self.wandb.close(is_finished=error is None)
