"""Many runs on many ranks: each rank claims the next free run, and interleaves several on a GPU."""

import json
import math
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from iwae_dist.atomic_io import read_json, write_atomic, write_json
from iwae_dist.checkpointing.run_directory import RunDirectory, list_run_directories
from iwae_dist.checkpointing.wandb_client import resolve_mode
from iwae_dist.config import Config
from iwae_dist.errors import StopRequested, UserError, format_error
from iwae_dist.estimators.objectives import Bound
from iwae_dist.model.iwae import IWAE
from iwae_dist.runtime.distributed import DistributedContext
from iwae_dist.runtime.memory import get_memory_budget
from iwae_dist.tracking.console import Console
from iwae_dist.tracking.wandb_destination import resolve_destination
from iwae_dist.training import plan
from iwae_dist.training.job import Job
from iwae_dist.training.run import Run, init_training, prepare_job
from iwae_dist.training.run_data import DataCache

MAX_AUTO_RUNS_PER_GPU = 16
POLL_SECONDS = 0.2
RATE_KEY = "train_images_per_second"
SHARED_DIRECTORY_TIMEOUT_SECONDS = 10  # a network file system shows a new file late

ModelFactory = Callable[[Config], tuple[IWAE | None, Bound | None]]


def run_grid(configs: dict[str, Config], out: Path, runs_per_device: int | None, build_model: ModelFactory) -> None:
    """`configs` are by the name of their directory under `out`. `runs_per_device=None` chooses from the device."""
    with init_training(0) as context:
        grid = Grid(context, out, build_model)
        pending, finished = grid.validate(configs)
        limit = runs_per_device or (MAX_AUTO_RUNS_PER_GPU if context.device.type == "cuda" else 1)
        run_count = min(limit, grid.max_runs_per_device, max(1, math.ceil(len(pending) / context.world_size)))
        grid.check_shared_directory()
        if context.is_main:
            counts = f"{len(configs)} runs, {len(finished)} finished before"
            grid.console.log_message(f"{context.describe()}; {counts}; {run_count} at a time on each")
            grid.write_summary(finished | {Path(config.out).name: {"status": "unfinished"} for config in pending})
        with context.defer_signals():
            outcomes = finished | grid.train(pending, run_count)
        context.run_on_main(lambda: grid.finish(outcomes))


class Grid:
    def __init__(self, context: DistributedContext, out: Path, build_model: ModelFactory) -> None:
        self.context, self.local_context, self.out, self.build_model = context, context.isolate(), out, build_model
        self.console, self.data_cache, self.max_runs_per_device = Console(), DataCache(), 2**31
        self.summary_file = out / "grid.json"
        self.rate: float | None = None
        self.store, self.start_time = context.create_store(), time.perf_counter()

    def validate(self, configs: dict[str, Config]) -> tuple[list[Config], dict[str, Any]]:
        """Check every run before any starts. Returns the configs left to train, and the outcomes of the others."""
        self.context.require_equal("the grid", {name: config.get_result_settings() for name, config in configs.items()})
        if (self.out / "run.json").exists():
            raise UserError(f"{self.out} holds a single run; choose another --out for a grid")
        summary = read_json(self.summary_file) if self.summary_file.exists() else {RATE_KEY: None}
        if not isinstance(summary, dict) or RATE_KEY not in summary:
            raise UserError(f"{self.summary_file} is another program's; choose another --out")
        self.rate = summary[RATE_KEY]  # a start that trains nothing keeps it
        # A run keeps its directory when a new --param changes the names.
        unnamed = {
            _get_settings_key(directory.read_config(), directory.read_identity()): directory
            for directory in list_run_directories(self.out)
            if directory.path.name not in configs
        }
        pending, finished, error = [], {}, None
        try:
            for name, config in configs.items():  # noqa: B007
                job, directory = self._prepare_job(config), RunDirectory(config.out)
                if (
                    not directory.path.exists()
                    and (key := _get_settings_key(job.config, job.get_identity())) in unnamed
                ):
                    directory = unnamed.pop(key)
                    job = self._prepare_job(config := replace(config, out=str(directory.path)))
                if results := directory.read_results():
                    finished[directory.path.name] = {"status": "finished", "test_nll": results["test_nll"]}
                    continue
                resolve_destination(job.config, directory, resolve_mode(config.wandb.mode), self.out.name)
                pending.append(config)
                self.max_runs_per_device = min(self.max_runs_per_device, _count_concurrent_runs(job))
        except UserError as cause:
            error = f"{name}: {cause}"
        if error := self.context.gather_first(error):
            raise UserError(error)
        return self.context.run_on_main(lambda: (pending, finished))

    def check_shared_directory(self) -> None:
        marker = self.out / f".shared-{self.context.run_on_main(lambda: secrets.token_hex(8))}"
        self.context.run_on_main(lambda: write_atomic(marker, ""))
        deadline = time.monotonic() + SHARED_DIRECTORY_TIMEOUT_SECONDS
        while not marker.exists() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        rank = self.context.gather_first(None if marker.exists() else self.context.rank)
        self.context.run_on_main(marker.unlink)
        if rank is not None:
            raise UserError(f"rank {rank} does not see rank 0's {self.out}; a grid needs an --out that all nodes share")
        self.start_time = time.perf_counter()  # the ranks have just synchronized, so their clocks share this origin

    def train(self, configs: list[Config], run_count: int) -> dict[str, Any]:
        """Claim and train runs until none is left. Returns every run's outcome, once all ranks have ended."""
        while not self._poll_stop() and (first := self.store.add("claimed", run_count) - run_count) < len(configs):
            self._interleave([self._iterate_run(config) for config in configs[first : first + run_count]])
        # Through the store, since a collective would time out while another rank is still training.
        self.store.add("ended", 1)
        while self.store.add("ended", 0) < self.context.world_size:
            self._poll_stop()
            time.sleep(POLL_SECONDS)
        names = [Path(config.out).name for config in configs]
        keys = {name: f"outcome/{name}" for name in names}
        return {
            name: json.loads(self.store.get(key)) if self.store.check([key]) else {"status": "unfinished"}
            for name, key in keys.items()
        }

    def _interleave(self, runs: list[Iterator[None]]) -> None:
        """Advance the runs in turn, a step at a time. On a GPU each has its own stream, so their kernels overlap."""
        is_cuda, poll_time = self.context.device.type == "cuda", time.perf_counter()
        streams = {run: torch.cuda.Stream() if is_cuda else None for run in runs}
        with ExitStack() as restore:
            if is_cuda:
                restore.callback(torch.cuda.set_stream, torch.cuda.current_stream())
            while streams:
                for run, stream in list(streams.items()):
                    if stream:
                        torch.cuda.set_stream(stream)
                    if next(run, StopIteration):
                        del streams[run]
                        torch.cuda.empty_cache()  # a stream's cached memory serves no other stream
                if time.perf_counter() > poll_time + POLL_SECONDS:
                    poll_time = time.perf_counter()
                    self._poll_stop()

    def _iterate_run(self, config: Config) -> Iterator[None]:
        name, run = Path(config.out).name, None
        outcome: dict[str, Any] = {"status": "unfinished"}
        console = Console(prefix=f"{name}: ", shows_progress=False)
        try:
            if self.local_context.stop_requested:
                return
            run = Run(self._prepare_job(config), console, group=self.out.resolve().name)
            if self.context.device.type == "cuda":  # other runs' streams read the data that this one may have loaded
                torch.cuda.synchronize()
            with closing(run.iterate_steps()) as steps:
                yield from steps
            outcome = {"status": "finished", "test_nll": run.results["test_nll"]}
        except StopRequested:
            pass
        except Exception as error:  # whatever ends one run, the others continue
            message = (
                format_error(error)
                if isinstance(error, UserError)
                else f"{type(error).__name__}: {format_error(error)}"
            )
            outcome = {"status": "failed", "error": message}
            console.log_message(f"failed: {message}")
        if run and run.trainer and (timing := run.trainer.timing):
            image_count, first_step, last_step = timing
            outcome["timing"] = [image_count, first_step - self.start_time, last_step - self.start_time]
        self.store.set(f"outcome/{name}", json.dumps(outcome))

    def _prepare_job(self, config: Config) -> Job:
        model, bound = self.build_model(config)
        return prepare_job(config, self.local_context, model, bound, data_cache=self.data_cache)

    def _poll_stop(self) -> bool:
        """A stop request to any rank stops them all."""
        if self.store.add("stop", int(self.context.stop_requested)):
            self.local_context.request_stop()
        return self.local_context.stop_requested

    def write_summary(self, outcomes: dict[str, Any]) -> None:
        write_json(self.summary_file, {RATE_KEY: self.rate, "world_size": self.context.world_size, "runs": outcomes})

    def finish(self, outcomes: dict[str, Any]) -> None:
        if timings := [outcome.pop("timing") for outcome in outcomes.values() if "timing" in outcome]:
            image_counts, first_steps, last_steps = zip(*timings, strict=True)
            self.rate = sum(image_counts) / (max(last_steps) - min(first_steps))
            self.console.log_message(f"{self.rate:,.0f} images/s in total, from the first step to the last")
        self.write_summary(outcomes)
        names = {
            status: [name for name in outcomes if outcomes[name]["status"] == status]
            for status in ("unfinished", "failed")
        }
        if names["unfinished"]:
            raise StopRequested(
                f"stopped with {len(names['unfinished'])} runs unfinished; the same command continues them"
            )
        if failed := names["failed"]:
            raise UserError(
                f"{len(failed)} of {len(outcomes)} runs failed; {failed[0]}: {outcomes[failed[0]]['error']}"
            )
        self.console.log_message(
            f"all {len(outcomes)} runs are finished; compare them with: iwae-dist report {self.out}"
        )


def _get_settings_key(config: Config, identity: dict[str, Any]) -> str:
    return json.dumps([config.get_result_settings(), identity["data"], identity.get("model")], sort_keys=True)


def _count_concurrent_runs(job: Job) -> int:
    if not job.model.is_builtin and not job.capture_skip_reason:  # their graphs would share the generator's state
        return 1
    return max(
        1,
        int(
            get_memory_budget(job.context.device)
            // plan.estimate_run_bytes(job.model, job.config, job.micro_batch_size)
        ),
    )
