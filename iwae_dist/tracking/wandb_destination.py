"""Where a run goes in wandb: its entity, project, id, name and group. The run directory stores them."""

import os
import re
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from iwae_dist.atomic_io import write_json
from iwae_dist.checkpointing import wandb_client
from iwae_dist.checkpointing.run_directory import RunDirectory
from iwae_dist.config import Config
from iwae_dist.errors import UserError

INVALID_PROJECT_PATTERN = r"[/\\#?%:]|(?<=.{128}).+"


def resolve_destination(
    config: Config, directory: RunDirectory, mode: str, group: str | None
) -> tuple[Config, dict[str, Any]]:
    """`config` with the project and entity that the run goes to, and the run's id, name and group.

    A sweep decides first, then an option, then an earlier start of the run, then wandb's own settings.
    """
    stored = directory.read_identity() if directory.identity_file.exists() else {}
    destination = {}
    for name in ("project", "entity"):
        value, variable = getattr(config.wandb, name), os.environ.get(f"WANDB_{name.upper()}")
        if "WANDB_SWEEP_ID" in os.environ and variable:
            value = variable
        elif f"wandb.{name}" not in config.explicit_keys and stored:
            value = getattr(directory.read_config().wandb, name)
        elif f"wandb.{name}" not in config.explicit_keys and value == getattr(Config().wandb, name):
            value = variable or (mode != "disabled" and getattr(wandb_client.get_settings(), name)) or value
        if value is not None and (not value or re.search(INVALID_PROJECT_PATTERN, value)) and not stored:
            raise UserError(f"wandb.{name} {value!r} must have 1 to 128 characters, and none of / \\ # ? % :")
        destination[name] = value
    variables: Mapping[str, str] = {} if group else os.environ  # one id or name cannot serve all the runs of a grid
    identity = {
        "id": stored.get("id") or make_valid_name(variables.get("WANDB_RUN_ID") or secrets.token_hex(4), 64),
        "name": variables.get("WANDB_NAME") or stored.get("name"),
        "group": os.environ.get("WANDB_RUN_GROUP") or group or stored.get("group"),
    }
    return replace(config, wandb=replace(config.wandb, **destination)), identity


def store_entity(directory: RunDirectory, entity: str) -> None:
    """The account's default entity, so that a later sync from another login finds the same run."""
    identity = directory.read_identity()
    if not identity["config"]["wandb"]["entity"]:
        identity["config"]["wandb"]["entity"] = entity
        write_json(directory.identity_file, identity)


def make_valid_name(name: str, max_length: int) -> str:
    return re.sub(r"[^\w.-]", "-", name, flags=re.ASCII)[:max_length]
