"""A preset's name or a YAML file to a `Config`."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from iwae_dist.config import Config, flatten
from iwae_dist.errors import UserError, format_error
from iwae_dist.options import SECTIONS, SPECS, TEXT_KEYS, apply_options

PRESET_DIRECTORY = Path(__file__).parent / "configs"
DEFAULT_PRESET = "mnist"
MAX_YAML_BYTES = 2**16
# A run's config.yaml has every setting, but format 1 predates these.
KEYS_AFTER_FORMAT_1 = {
    "data.validation_path",
    "data.shape",
    "model.factory",
    "model.covariance",
    "model.context",
    "train.cuda_graph",
    "wandb.log_examples",
    "eval.method",
    "eval.ais_steps",
    "data.columns",
    "data.header",
    "train.early_stopping",
    "train.averaging",
    "auto_size",
}


def list_presets() -> list[str]:
    return sorted(path.stem for path in PRESET_DIRECTORY.glob("*.yaml"))


def resolve_config(source: str | Path | None = None, options: Mapping[str, Any] | None = None) -> Config:
    """The preset or YAML file `source`, with `options` over it."""
    source = str(DEFAULT_PRESET if source is None else source)
    path = PRESET_DIRECTORY / f"{source}.yaml" if source in list_presets() else Path(os.path.expanduser(source))
    if not path.is_file():
        raise UserError(f"--config {source} is neither a file nor a preset ({', '.join(list_presets())})")
    settings = _read_yaml(path)
    preset = settings.pop("extends", None)
    if preset is not None and preset not in list_presets():
        raise UserError(f"{path} extends {preset}, which is not a preset ({', '.join(list_presets())})")
    # `wandb agent` starts all its trials in one directory.
    trial = f"-{os.environ.get('WANDB_RUN_ID')}" if "WANDB_SWEEP_ID" in os.environ else ""
    base = replace(resolve_config(preset) if preset else Config(), out=f"runs/{path.stem}{trial}")
    is_inherited = path.parent.samefile(PRESET_DIRECTORY) or settings.keys() >= SPECS.keys() - KEYS_AFTER_FORMAT_1
    return apply_options(apply_options(base, settings, is_explicit=not is_inherited), options or {})


def read_sweep_options(known_keys: Collection[str] | None = None) -> dict[str, Any]:
    """The parameters of the wandb sweep trial that this process is. wandb logs them, so they override every option.

    With `known_keys`, others are left out: a Python script may sweep parameters of its own.
    """
    path = Path(os.environ.get("WANDB_SWEEP_PARAM_PATH", ""))
    if "WANDB_SWEEP_ID" not in os.environ or not path.is_file():
        return {}
    entries = yaml.safe_load(path.read_bytes())
    options = flatten(
        {key: entry["value"] for key, entry in entries.items() if isinstance(entry, dict) and key[0] != "_"}
    )
    return {key: value for key, value in options.items() if known_keys is None or key in known_keys}


def _read_yaml(path: Path) -> dict[str, Any]:
    """Dotted keys to the text as typed. Reading the syntax tree expands no alias and lets no repeated key pass."""
    if path.stat().st_size > MAX_YAML_BYTES:
        raise UserError(f"{path} is larger than the limit for a config, {MAX_YAML_BYTES} bytes")
    try:
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {format_error(error)}") from error
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} must hold `key: value` settings")
    settings: dict[str, Any] = {}

    def read_mapping(mapping: yaml.MappingNode, prefix: str) -> None:
        for key_node, node in mapping.value:
            key = prefix + (key_node.value if isinstance(key_node, yaml.ScalarNode) else "?")
            if key in settings:
                raise UserError(f"{path} is not valid YAML: {key} appears twice")
            if isinstance(node, yaml.MappingNode) and key in SECTIONS:
                settings[key] = None
                read_mapping(node, f"{key}.")
            elif isinstance(node, yaml.ScalarNode):
                is_text = key in TEXT_KEYS and SPECS[key].type is str
                settings[key] = None if node.tag.endswith(":null") and not is_text else node.value
            elif isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
                settings[key] = [item.value for item in node.value]
            else:
                raise UserError(f"{path}: {key} is not a setting with nested values")

    read_mapping(root, "")
    return settings
