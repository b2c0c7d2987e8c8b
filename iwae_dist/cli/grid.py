"""`--param KEY=V1,V2` options to the configs of a grid."""

__lazy_modules__ = ["iwae_dist.api.functions"]  # --help must not import torch

import hashlib
import os
import re
from collections.abc import Mapping
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from iwae_dist.api.functions import choose_preset
from iwae_dist.config import Config
from iwae_dist.errors import UserError
from iwae_dist.presets import resolve_config

MAX_RUNS, MAX_NAME_LENGTH = 10_000, 120


def expand_grid(source: str | None, options: Mapping[str, Any], params: list[str]) -> tuple[Path, dict[str, Config]]:
    """The grid's directory, and each combination's config by the name of its run directory."""
    if not options.get("out", "").strip():
        raise UserError("a grid needs --out, the directory for its runs")
    if "WANDB_SWEEP_ID" in os.environ:
        raise UserError("a grid cannot be a trial of a wandb sweep, which is a single run")
    values: dict[str, list[str]] = {}
    for param in params:
        key, _, text = param.partition("=")
        if not re.fullmatch(r"(?:(?:\[[^\[\]]*\]|[^,\[\]]+)(?:,(?!$)|$))+", text):
            raise UserError(f"--param {param} must read KEY=V1,V2, with any list in brackets")
        if key in values or key in options or (key == "config" and source):
            raise UserError(f"{key} is given twice; a --param lists all the values of its setting")
        values[key] = list(dict.fromkeys(value.strip() for value in re.findall(r"\[[^\]]*\]|[^,]+", text)))
    if (count := prod(map(len, values.values()))) > MAX_RUNS:
        raise UserError(f"the grid has {count:,} combinations; the limit is {MAX_RUNS:,}")

    out, configs = Path(os.path.expanduser(options["out"])), {}
    keys = sorted(
        values, key=lambda key: (key == "seed", key)
    )  # seeds vary fastest, so runs that share code are adjacent
    for combination in product(*(values[key] for key in keys)):
        settings = dict(zip(keys, combination, strict=True))
        name = _format_name(settings)
        preset = settings.pop("config", source) or choose_preset({**options, **settings})
        try:
            configs[name] = resolve_config(preset, {**options, **settings, "out": out / name})
        except UserError as error:
            raise UserError(f"{name}: {error}") from error
    return out, configs


def _format_name(settings: Mapping[str, str]) -> str:
    name = ",".join(f"{key}={re.sub(r'[\[\] ]', '', value).replace(',', '+')}" for key, value in settings.items())
    safe_name = re.sub(r"[^\w.,=+-]", "_", name, flags=re.ASCII)[-MAX_NAME_LENGTH:].lstrip(".-")
    return name if safe_name == name else f"{safe_name}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:8]}"
