"""What users call a CHECKPOINT (a file, a run directory or a wandb artifact) to its contents."""

import os
from pathlib import Path

from iwae_dist.checkpointing import wandb_client
from iwae_dist.checkpointing.checkpoint import Checkpoint, read_checkpoint
from iwae_dist.checkpointing.run_directory import RunDirectory


def open_checkpoint(source: str | Path, wandb_mode: str = "auto") -> Checkpoint:
    if str(source).startswith(wandb_client.SCHEME):
        return read_checkpoint(wandb_client.fetch_artifact(str(source), wandb_mode))
    path = Path(os.path.expanduser(source))
    return read_checkpoint(RunDirectory(path).model_file if path.is_dir() else path)
