"""A whole run: check the input, claim the directory, then start, resume, or find that nothing is left to do."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any

import torch

from iwae_dist import rng
from iwae_dist.checkpointing.checkpoint import Checkpoint
from iwae_dist.checkpointing.run_directory import RunDirectory
from iwae_dist.checkpointing.sources import open_checkpoint
from iwae_dist.checkpointing.wandb_client import SCHEME
from iwae_dist.config import Config
from iwae_dist.data.source import Source
from iwae_dist.errors import StopRequested, UserError, log_warning
from iwae_dist.estimators.objectives import Bound
from iwae_dist.model.iwae import IWAE
from iwae_dist.model.networks import use_mode
from iwae_dist.options import SPECS, apply_options
from iwae_dist.presets import read_sweep_options
from iwae_dist.runtime.distributed import DistributedContext, init_distributed
from iwae_dist.runtime.precision import autocast
from iwae_dist.tracking.console import Console
from iwae_dist.tracking.recorder import Recorder
from iwae_dist.training.job import Job
from iwae_dist.training.loop import Trainer
from iwae_dist.training.run_data import DataCache


@contextmanager
def init_training(seed: int) -> Iterator[DistributedContext]:
    """Whatever modes the caller has entered, and with its generator restored afterwards."""
    with (
        init_distributed() as context,
        torch.inference_mode(False),
        torch.enable_grad(),
        autocast(context.device, "fp32"),
        rng.fork_generator(seed, context.device),
    ):
        yield context


def run_training(
    config: Config,
    model: IWAE | None = None,
    bound: Bound | None = None,
    parent: Checkpoint | None = None,
    arrays: Mapping[str, Source] | None = None,
) -> tuple[dict[str, Any], Checkpoint | None]:
    """The results, and the best model if the caller passed one. `parent` is that model's state, if it is trained."""
    with init_training(config.seed) as context, closing(Console(silent=not context.is_main)) as console:
        # From rank 0, since the agent's file is on its node alone.
        config = apply_options(config, context.run_on_main(lambda: read_sweep_options(SPECS)))
        run = Run(prepare_job(config, context, model, bound, parent, arrays), console)
        with closing(run.iterate_steps()) as steps:
            next(steps, None)  # until here there is nothing to save, so a signal just ends the process
            with context.defer_signals():
                for _ in steps:
                    pass
        return run.results, context.run_on_main(lambda: open_checkpoint(run.directory.path)) if model else None


def train_without_files(config: Config, data: Source) -> Checkpoint:
    """The best model by validation, from this process alone. No test set is held out."""
    with init_training(config.seed) as context:
        job = Job(config, context.isolate(), arrays={"train": data}, has_test=False)
        trainer = Trainer(job, None, None)
        for _ in trainer.iterate_steps():
            pass
        return trainer.get_best_model()


def prepare_job(
    config: Config,
    context: DistributedContext,
    model: IWAE | None = None,
    bound: Bound | None = None,
    parent: Checkpoint | None = None,
    arrays: Mapping[str, Source] | None = None,
    data_cache: DataCache | None = None,
) -> Job:
    """Check the input against itself and against the run directory. This writes nothing."""
    directory = RunDirectory(config.out)
    own = context.run_on_main(directory.peek_checkpoint)
    if config.init:
        parent = context.run_on_main(lambda: _open_parent(config, is_resumed=own is not None))
    elif own:  # the caller's model may hold this very run's weights by now
        parent = None
    job = Job(config, context, own, parent, model, bound, arrays, data_cache)
    context.run_on_main(lambda: directory.check(job.config, job.get_identity()))
    return job


class Run:
    def __init__(self, job: Job, console: Console, group: str | None = None) -> None:
        """`group` names the grid that the run belongs to."""
        self.job, self.console, self.group, self.directory = job, console, group, RunDirectory(job.config.out)
        self.results = job.context.run_on_main(lambda: self.directory.read_results() or {})
        self.trainer: Trainer | None = None

    def iterate_steps(self) -> Generator[None]:
        """Yields after the warm-up, and then as `Trainer.iterate_steps` does. At its end, `results` is set."""
        job, context, directory, console = self.job, self.job.context, self.directory, self.console
        if self.results:
            console.log_message(f"{directory.path} is finished; nothing was changed")
            console.log_results(self.results)
            return
        recorder = Recorder(job.config, directory, console, job.model, job.splits["validation"])
        context.run_on_main(lambda: recorder.resolve_wandb_settings(self.group))
        with closing(directory), recorder, use_mode(job.model, training=True):
            context.run_on_main(lambda: recorder.claim_directory(job.get_identity()))
            for line in job.list_messages():
                console.log_message(line)
            self.trainer = Trainer(
                job, recorder, context.run_on_main(lambda: directory.read_newest_checkpoint(log_warning))
            )
            yield
            try:
                yield from self.trainer.iterate_steps()
                self.results = self.trainer.test()
            except StopRequested as stop:
                raise StopRequested(
                    f"{stop}; the run is saved and unfinished, and the same command continues it"
                ) from None


def _open_parent(config: Config, is_resumed: bool) -> Checkpoint | None:
    """A resumed run does not need its parent, but a local one that is still there must be unchanged."""
    assert config.init
    if not is_resumed:
        return open_checkpoint(config.init, config.wandb.mode)
    with suppress(UserError):
        return None if config.init.startswith(SCHEME) else open_checkpoint(config.init)
    return None
