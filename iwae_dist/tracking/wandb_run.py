"""A run directory mirrored to one wandb run. The directory is the truth, so the mirror can always be made again."""

import json
import os
import re
import shlex
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from iwae_dist.checkpointing import wandb_client
from iwae_dist.checkpointing.checkpoint import read_checkpoint
from iwae_dist.checkpointing.run_directory import RunDirectory
from iwae_dist.errors import UserError, format_error, log_warning
from iwae_dist.tracking.console import Console
from iwae_dist.tracking.wandb_destination import INVALID_PROJECT_PATTERN, make_valid_name, store_entity

CLOSE_TIMEOUT_SECONDS = {True: 25, False: 3}  # for a finished run, and for one that a launcher is waiting on


def _to_unicode(value: Any) -> Any:
    """wandb refuses the surrogates that stand for a file name's undecodable bytes."""
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


class WandbRun:
    def __init__(
        self, directory: RunDirectory, mode: str, history: list[dict[str, Any]], finish_timeout: float = 20
    ) -> None:
        self.wandb, self.directory, self.online = wandb_client.import_wandb(), directory, mode == "online"
        config, identity = directory.read_config(), directory.read_identity()
        run_id = make_valid_name(identity["id"], 64)
        # Reconstructions show the examples themselves.
        may_show_examples = config.wandb.log_examples or identity.get("has_public_images", not config.data.path)
        self.image_names = ["samples", *["reconstructions"] * may_show_examples]
        if not self.online:  # an earlier start's file may run past the checkpoint; this one replaces it, whole
            for earlier in directory.path.glob(f"wandb/offline-run-*-{run_id}"):
                shutil.rmtree(earlier)
        self.run = wandb_client.init_run(
            finish_timeout,
            mode=mode,
            id=run_id,
            resume="allow" if self.online else None,
            entity=config.wandb.entity,
            project=re.sub(INVALID_PROJECT_PATTERN, "-", config.wandb.project),  # format 1 stored any name
            name=_to_unicode(identity.get("name") or directory.name),
            notes=_to_unicode(config.notes) or None,
            config=_to_unicode(config.to_shareable_dict()),
            allow_val_change=True,
            group=_to_unicode(identity.get("group")),
            job_type="train",
            dir=directory.path,
        )
        self.run.define_metric("*", step_metric="epoch")
        self.run.define_metric("test_nll_at_k", step_metric="k")
        self.artifact_name = f"{make_valid_name(directory.name, min(100, 127 - len(run_id)))}-{run_id}"
        self.next_step: int = self.run.step  # the server has every row before this one
        self.images: dict[str, Any] = {}
        self.uploaded: dict[str, object] = {}
        for row in history:
            self.log_epoch(row)

    def log_epoch(self, row: dict[str, Any]) -> None:
        self._log(row | self.images, step=row["epoch"])
        self.images = {}

    def log_checkpoint(self) -> None:
        """Offline, versions would only fill the disk with files that the directory has or has dropped."""
        if self.online:
            self.images = self._load_images()
            self._upload(self.directory.model_file, ["best"])
            self._upload(
                self.directory.list_checkpoints()[-1], ["latest"]
            )  # second: wandb gives `latest` to the last one

    def log_results(self, results: dict[str, Any]) -> None:
        step = results["epochs"] + 1
        self._log({"epoch": results["epochs"], "test_nll": results["test_nll"]} | self._load_images(), step)
        is_importance = results.get("eval_method", "importance") == "importance"  # another method's k is not alike
        for offset, (k, nll) in enumerate(results["nll_by_k"].items() if is_importance else [], 1):
            self._log({"k": int(k), "test_nll_at_k": nll}, step + offset)
        self.run.summary.update(_to_unicode(results))
        self._upload(self.directory.model_file, ["latest", "best"])

    def _log(self, row: dict[str, Any], step: int) -> None:
        if step >= self.next_step:
            layers = {f"active_units_layer_{i}": n for i, n in enumerate(row.get("active_units_per_layer", []), 1)}
            self.run.log(row | layers, step=step, commit=True)

    def _load_images(self) -> dict[str, Any]:
        paths = {name: self.directory.image_files[name] for name in self.image_names}
        return {name: self.wandb.Image(str(path)) for name, path in paths.items() if path.exists()}

    def _upload(self, path: Path, aliases: list[str]) -> None:
        # Training may replace the file during the upload. wandb's own staging would keep copies outside the directory.
        copy = self.directory.path.resolve() / "wandb" / "upload" / self.directory.model_file.name
        copy.parent.mkdir(exist_ok=True)
        try:
            shutil.copyfile(path, copy)
        except FileNotFoundError:
            return  # rotated away already; a newer one follows
        header = read_checkpoint(copy).header
        version = (header["metrics"], header.get("progress", {}).get("step"))
        if self.uploaded.get(aliases[0]) != version:
            self.uploaded[aliases[0]] = version
            artifact = self.wandb.Artifact(self.artifact_name, type="model", metadata=_to_unicode(header["metrics"]))
            artifact.add_file(str(copy), policy="immutable", skip_cache=True)
            self.run.log_artifact(artifact, aliases=aliases)
            if self.online:
                artifact.wait()


class BackgroundRun:
    """Makes a WandbRun's calls on a thread, so that a slow or dead server never holds training up."""

    def __init__(self, directory: RunDirectory, console: Console) -> None:
        self.directory, self.console = directory, console
        self.calls: SimpleQueue[Callable[[WandbRun], None] | None] = SimpleQueue()
        self.thread: threading.Thread | None = None
        self.outcome: str | None = None
        self.is_finished: bool | None = None  # until `close`

    def start(self, mode: str, history: list[dict[str, Any]]) -> None:
        if mode != "disabled":
            self.thread = threading.Thread(target=self._process_calls, args=(mode, history), daemon=True)
            self.thread.start()

    def call(self, action: Callable[[WandbRun], None]) -> None:
        if self.thread and self.thread.is_alive():
            self.calls.put(action)

    def close(self, is_finished: bool) -> None:
        if self.thread:
            self.is_finished = is_finished
            self.calls.put(None)
            self.thread.join(CLOSE_TIMEOUT_SECONDS[is_finished])
            self.console.log_message(
                self.outcome or f"wandb may lack part of the run; complete it with: {self._format_sync_command()}"
            )

    def _format_sync_command(self) -> str:
        return f"iwae-dist sync {shlex.quote(str(self.directory.path))}"

    def _process_calls(self, mode: str, history: list[dict[str, Any]]) -> None:
        try:
            mirror = WandbRun(self.directory, mode, history)
            if mirror.online:
                store_entity(self.directory, mirror.run.entity)
                self.console.log_message(f"wandb: {mirror.run.url}")
                outcome = f"wandb: {mirror.run.url}, model {wandb_client.SCHEME}{mirror.run.entity}/"
                outcome += f"{mirror.run.project}/{mirror.artifact_name}:best"
            else:
                offline_path = shlex.quote(os.path.relpath(Path(mirror.run.dir).parent))
                outcome = f"wandb is offline; upload with: {self._format_sync_command()}"
                outcome += f"   (or, here: wandb sync {offline_path})"
            while action := self.calls.get():
                action(mirror)
            mirror.run.finish(exit_code=0 if self.is_finished else 1)
            self.outcome = outcome
        except Exception as error:  # whatever wandb does, training goes on
            if self.is_finished is None:  # later, `close` says what to do; a launcher's stop also ends wandb's helper
                log_warning(f"wandb failed, and the run goes on without it: {format_error(error)}")


def sync_directory(directory: RunDirectory, timeout: float) -> str:
    """Upload whatever the server lacks, from the directory alone. Returns entity/project/id."""
    history, results = directory.read_history(), directory.read_results()
    wandb_client.resolve_mode("online")
    outcome: Future[str] = Future()

    def upload() -> None:
        try:
            mirror = WandbRun(directory, "online", history, timeout)
            if results:
                mirror.log_results(results)
            elif directory.list_checkpoints():
                mirror.log_checkpoint()
            path = mirror.run.path
            mirror.run.finish()
            outcome.set_result(path)
        except Exception as error:  # the client raises many unrelated types
            outcome.set_exception(UserError(f"cannot sync {directory.path}: {format_error(error)}"))

    threading.Thread(target=upload, daemon=True).start()  # some of the client's calls have no timeout of their own
    try:
        return outcome.result(timeout)
    except TimeoutError:
        raise UserError(
            f"cannot sync {directory.path}: no end after {timeout} seconds; on a slow link, raise --timeout"
        ) from None
