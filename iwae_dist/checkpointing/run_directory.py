"""The files of one run, and the rules that keep two runs out of one directory."""

import json
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from iwae_dist.atomic_io import read_json, write_atomic, write_json
from iwae_dist.checkpointing.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from iwae_dist.config import Config
from iwae_dist.errors import UserError, format_error
from iwae_dist.options import read_stored_config

IMAGE_NAMES = ("samples", "reconstructions")
IDENTITY_CHANGES = {
    "data": "the examples behind data.root, data.path, data.validation_path or data.test_path differ",
    "parent": "the weights behind init differ",
    "model": "the model's modules differ",
}


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.expanduser(path))
        self.identity_file = self.path / "run.json"
        self.config_file = self.path / "config.yaml"
        self.metrics_file = self.path / "metrics.jsonl"
        self.results_file = self.path / "results.json"
        self.model_file = self.path / "model.safetensors"
        self.scores_file = self.path / "test-scores.npy"
        self.checkpoint_directory = self.path / "checkpoints"
        self.image_files = {name: self.path / f"{name}.png" for name in IMAGE_NAMES}
        self._lock = FileLock(self.path / ".lock", blocking=False)

    @property
    def name(self) -> str:
        return self.path.resolve().name

    def read_identity(self) -> dict[str, Any]:
        if not self.identity_file.is_file():
            raise UserError(f"{self.path} is not a run directory: it has no {self.identity_file.name}")
        identity = read_json(self.identity_file)
        types = {"id": str, "data": dict, "config": dict}
        if not isinstance(identity, dict) or not all(isinstance(identity.get(key), types[key]) for key in types):
            raise UserError(f"{self.path} is not a run directory: its {self.identity_file.name} is another program's")
        return identity

    def read_config(self) -> Config:
        return read_stored_config(self.read_identity()["config"])

    def read_results(self) -> dict[str, Any] | None:
        """None until the run has finished."""
        return read_json(self.results_file) if self.results_file.exists() else None

    def read_history(self) -> list[dict[str, Any]]:
        lines = self.metrics_file.read_text().splitlines() if self.metrics_file.exists() else []
        return [json.loads(line) for line in lines if line.endswith("}")]  # a killed job may leave half a line

    def list_checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.checkpoint_directory.glob("step-*.safetensors"))

    def check(self, config: Config, identity: dict[str, Any]) -> None:
        """Refuse a directory that holds anything but this very run."""
        if not self.identity_file.exists():
            paths = [self.config_file, self.metrics_file, self.results_file, self.model_file, self.checkpoint_directory]
            if existing := [
                path.name for path in [*paths, self.scores_file, *self.image_files.values()] if path.exists()
            ]:
                raise UserError(f"{self.path} already holds {existing[0]} of something else; choose another --out")
            return
        stored, before = self.read_identity(), self.read_config().get_result_settings()
        if "format" not in stored and not self.list_checkpoints() and not self.model_file.exists():
            return  # format 1, stopped before it saved anything: its split may differ from today's
        changes = [
            f"{key} was {before[key]}, is {value}"
            for key, value in config.get_result_settings().items()
            # `auto` is resolved at each start, from the hardware and the launcher.
            if value != before[key] and not (key == "train.precision" and "auto" in (value, before[key]))
        ]
        changes = changes or [
            text for key, text in IDENTITY_CHANGES.items() if stored.get(key) not in (None, identity.get(key))
        ]
        if changes:
            raise UserError(f"{self.path} holds another run ({'; '.join(changes)}); {self._suggest_remedy(changes)}")

    def _suggest_remedy(self, changes: list[str]) -> str:
        remedy = f"resume it with --config {self.config_file}, or choose another --out"
        if any(change.startswith("train.epochs") for change in changes):
            remedy += f"; the schedule depends on train.epochs, so to train further use --init {self.path} there"
        return remedy

    def claim(self, config: Config, identity: dict[str, Any]) -> None:
        """Take the directory for this job, until `close`."""
        holder_file = self.path / ".lock-holder"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            holder = holder_file.read_text() if holder_file.exists() else "unknown"
            raise UserError(
                f"another live job is writing to {self.path} (holder: {holder}); for one job on several processes, use "
                "`accelerate launch`. If that job has ended, this file system lacks flock: remove "
                f"{self._lock.lock_file}"
            ) from None
        except OSError as error:
            raise UserError(f"cannot write to {self.path}: {format_error(error)}") from error
        write_atomic(holder_file, f"process {os.getpid()} on {socket.gethostname()}")
        self.check(config, identity)
        write_json(self.identity_file, {"format": 2, **identity, "config": config.to_dict()})
        write_atomic(self.config_file, yaml.safe_dump(config.to_dict(), sort_keys=False, allow_unicode=True))
        for leftover in self.checkpoint_directory.glob(".*.partial"):
            leftover.unlink()

    def close(self) -> None:
        if self._lock.is_locked:
            (self.path / ".lock-holder").unlink(missing_ok=True)
        self._lock.release()

    def peek_checkpoint(self) -> Checkpoint | None:
        """Any readable checkpoint of the run, for its header and schema. This needs no lock."""
        if self.identity_file.exists() and (self.list_checkpoints() or self.results_file.exists()):
            for path in [self.model_file, *reversed(self.list_checkpoints())]:
                with suppress(UserError):
                    return read_checkpoint(path)
        return None

    def read_newest_checkpoint(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """The newest intact one. Damaged ones after it are renamed, so that they count as none of those kept."""
        damaged: dict[Path, UserError] = {}
        for path in reversed(self.list_checkpoints()):
            try:
                checkpoint = read_checkpoint(path)
            except UserError as error:
                damaged[path] = error
                continue
            for damaged_path, cause in damaged.items():
                warn(f"{cause}; using {path.name}")
                damaged_path.replace(damaged_path.with_suffix(".damaged"))
            return checkpoint
        if damaged:
            raise UserError(f"{next(iter(damaged.values()))}; there is no earlier one, so remove it to start again")
        return None

    def add_checkpoint(self, state: Checkpoint, step: int, keep: int) -> None:
        write_checkpoint(self.checkpoint_directory / f"step-{step:010d}.safetensors", state)
        for path in self.list_checkpoints()[:-keep]:
            path.unlink()

    def write_history(self, rows: list[dict[str, Any]]) -> None:
        write_atomic(self.metrics_file, "".join(json.dumps(row) + "\n" for row in rows))

    def append_history(self, row: dict[str, Any]) -> None:
        """Not flushed to the disk: checkpoints hold the rows too, and a resumed run writes them again."""
        try:
            with self.metrics_file.open("a") as file:
                file.write(json.dumps(row) + "\n")
        except OSError as error:
            raise UserError(f"cannot write {self.metrics_file}: {format_error(error)}") from error


def list_run_directories(grid_directory: Path) -> list[RunDirectory]:
    return [RunDirectory(path.parent) for path in sorted(grid_directory.glob("*/run.json"))]
