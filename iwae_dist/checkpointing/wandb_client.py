"""The wandb library itself: whether it may go online, its settings, and fetching an artifact."""

import os
import re
from pathlib import Path
from types import ModuleType
from typing import Any

from iwae_dist.atomic_io import get_cache_directory
from iwae_dist.errors import UserError, format_error, log_warning

SCHEME = "wandb://"
LOCAL_MODES = {"offline": "offline", "dryrun": "offline", "disabled": "disabled"}
CONNECT_TIMEOUT_SECONDS = 10


def import_wandb() -> ModuleType:
    try:
        import wandb
    except ImportError:
        wandb = None  # type: ignore[assignment]
    if not hasattr(wandb, "init"):  # a stray ./wandb directory imports too
        raise UserError("wandb is not installed; install it, or pass --wandb.mode disabled")
    return wandb


def get_settings() -> Any:
    """wandb's own resolved settings: those of `wandb offline`, `wandb init` and the environment."""
    try:
        return import_wandb().setup().settings
    except (import_wandb().Error, ValueError) as error:
        raise UserError(f"wandb refuses its settings: {format_error(error)}") from error


def has_key() -> bool:
    """Reads the environment and ~/.netrc. It makes no connection, and never prompts."""
    host = get_settings().base_url
    from wandb.sdk.lib import wbauth

    try:
        return wbauth.authenticate_session(host=host, source="iwae_dist", prompt=False) is not None
    except import_wandb().Error as error:
        raise UserError(f"the wandb key is not usable: {format_error(error)}") from error


def resolve_mode(requested: str) -> str:
    if requested == "auto":  # the variable first, so that `disabled` needs no wandb
        requested = LOCAL_MODES.get(os.environ.get("WANDB_MODE", "")) or LOCAL_MODES.get(get_settings().mode, "auto")
    if requested != "disabled":
        import_wandb()
    if requested in ("offline", "disabled"):
        return requested
    if has_key():
        return "online"
    if requested == "online":
        raise UserError("wandb needs a key to go online: run `wandb login`, or set WANDB_API_KEY")
    return "offline"


def init_run(finish_timeout: float = 20, **options: Any) -> Any:
    """A quiet run with bounded waits, which leaves alone any run that the caller's own code has open."""
    settings = import_wandb().Settings(
        silent=True,
        console="off",
        init_timeout=CONNECT_TIMEOUT_SECONDS,
        finish_timeout=finish_timeout,
        finish_timeout_raises=True,
    )
    return import_wandb().init(reinit="create_new", settings=settings, **options)


def fetch_artifact(address: str, mode: str) -> Path:
    """The checkpoint file of wandb://entity/project/name:alias, from the cache if it is there.

    The use is recorded if `mode` comes to online.
    """
    parts = re.fullmatch(r"([^/:]+)/([^/:]+)/([^/:]+)(?::([^/:]+))?", address.removeprefix(SCHEME))
    if not parts:
        raise UserError(f"{address} should read {SCHEME}entity/project/name:alias")
    entity, project, name, alias = parts.groups("latest")
    resolve_mode("online")
    try:
        artifact = import_wandb().Api(timeout=CONNECT_TIMEOUT_SECONDS).artifact(f"{entity}/{project}/{name}:{alias}")
        names = [entry for entry in artifact.manifest.entries if entry.endswith(".safetensors")]
        if len(names) != 1:
            raise ValueError("it does not hold exactly one .safetensors file")
        directory = artifact.download(str(get_cache_directory() / "artifacts" / artifact.digest), skip_cache=True)
    except Exception as error:  # the client raises many unrelated types
        raise UserError(f"cannot fetch {address}: {format_error(error)}") from error
    if resolve_mode(mode) == "online":
        try:
            with init_run(entity=entity, project=project, job_type="reuse", dir=get_cache_directory()) as run:
                run.use_artifact(artifact)
        except Exception as error:  # a project that one may read but not write to, for example
            log_warning(f"the use of {address} was not recorded: {format_error(error)}")
    return Path(directory, names[0])
