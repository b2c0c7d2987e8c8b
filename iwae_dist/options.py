"""Options from the command line, YAML or Python, applied to a `Config` through one jsonargparse parser."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from functools import cache
from typing import Any, NoReturn

from jsonargparse import SUPPRESS, ArgumentParser

from iwae_dist.config import (
    DATA_PATH_KEYS,
    DEFAULT_EVAL_K,
    Config,
    EvalConfig,
    ObjectiveConfig,
    flatten,
    get_choices,
    iterate_settings,
)
from iwae_dist.errors import UserError

SPECS = {key: spec for key, spec, _ in iterate_settings()}
SECTIONS: dict[str, Any] = {spec.name: spec.type for spec in fields(Config) if is_dataclass(spec.type)}
TEXT_KEYS = {key for key, spec in SPECS.items() if spec.type in (str, str | None)}
# The settings that have an effect only under a condition, and that condition.
CONDITIONS: dict[str, tuple[str, Callable[[Config], Any]]] = {
    "objective.beta": ("objective.name ciwae", lambda config: config.objective.name == "ciwae"),
    "objective.alpha": ("objective.name renyi", lambda config: config.objective.name == "renyi"),
    "objective.m": ("objective.name miwae or piwae", lambda config: config.objective.name in ("miwae", "piwae")),
    "objective.early_k": ("objective.early_share above 0", lambda config: config.objective.early_share),
    "model.components": ("model.prior mixture", lambda config: config.model.prior == "mixture"),
    "model.channels": ("model.network conv or conv-decoder", lambda config: config.model.has_convolutions),
    "model.conv_depth": ("model.network conv or conv-decoder", lambda config: config.model.has_convolutions),
    "eval.ais_steps": ("eval.method ais", lambda config: config.eval.method == "ais"),
    "data.name": ("data.path unset", lambda config: not config.data.path),
}


class Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if unknown := re.match(r"unrecognized arguments: (\S+)", message, re.I):
            key = unknown[1].lstrip("-").partition("=")[0]
            raise UserError(f"unknown option {unknown[1]} for {self.prog}{_suggest_key(key)}")
        raise UserError(" ".join(re.sub(r'Parser key "(.*?)"|\n\s*Source: .*', r"\1", message).split()))

    def add_settings(self, *prefixes: str, defaults: Config | None = None) -> None:
        """An option for each setting under `prefixes`. `defaults` appear in the help; unset options stay absent."""
        for key, spec, default in iterate_settings(defaults):
            if key.startswith(prefixes):
                text = spec.metadata["help"]
                if defaults and default not in (None, "") and key != "out":
                    text += f" ({','.join(map(str, default)) if isinstance(default, tuple) else str(default).lower()})"
                value_type = parse_sizes if "tuple" in str(spec.type) else spec.type
                metavar = "|".join(get_choices(spec)) or ("N" if spec.type is int else "VALUE")
                self.add_argument(f"--{key}", type=value_type, default=SUPPRESS, metavar=metavar, help=text)


def parse_sizes(value: Any) -> tuple[int, ...]:
    """50, 100,50 or [100, 50]."""
    items = value if isinstance(value, list | tuple) else re.findall(r"[^\s,()\[\]]+", str(value))
    if not all(re.fullmatch(r"-?\d+", str(item)) for item in items):
        raise TypeError(f"Expected a list of integers. Got value: {value}")
    return tuple(map(int, items))


def apply_options(config: Config, options: Mapping[str, Any], is_explicit: bool = True) -> Config:
    """A copy of `config` with `options`, nested or dotted, over it. `is_explicit` says that the user gave them."""
    new = {key: value for key, value in flatten(options).items() if not (key in SECTIONS and value is None)}
    for key in new.keys() - SPECS.keys():
        raise UserError(f"unknown setting {key}{_suggest_key(key)}")
    values = {key: value for key, _, value in iterate_settings(config)}
    explicit_keys = config.explicit_keys - new.keys()
    if new.keys() & {"data.name", "data.path"}:  # a new source of data replaces the old one whole
        values |= dict.fromkeys(["data.path", "data.validation_path", "data.test_path"])
        explicit_keys -= {"data.name", "data.path", "data.validation_path", "data.test_path"}
    values |= _parse_values(new)
    if values["eval.method"] not in (config.eval.method, None) and "eval.k" not in explicit_keys | new.keys():
        values["eval.k"] = DEFAULT_EVAL_K[values["eval.method"]]
    if is_explicit:
        explicit_keys |= {key for key, value in new.items() if value is not None}
    values |= {key: value for key, value in _adapt_inherited(values).items() if key not in explicit_keys}
    tree: dict[str, dict[str, Any]] = {name: {} for name in ["", *SECTIONS]}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        tree[section][name] = value
    sections = {name: section_type(**tree[name]) for name, section_type in SECTIONS.items()}
    return Config(**tree[""], **sections, explicit_keys=explicit_keys)


def read_stored_config(tree: Mapping[str, Any]) -> Config:
    """A run's own config. Settings that this release does not have are dropped."""
    return apply_options(Config(), {key: value for key, value in flatten(tree).items() if key in SPECS}, False)


def build_objective(name: str, k: int, settings: Mapping[str, Any]) -> ObjectiveConfig:
    """An objective on its own, for one call of a loss."""
    for key in settings.keys() - {"m", "beta", "alpha", "resample"}:
        raise UserError(f"unknown objective setting {key}; the settings are m, beta, alpha and resample")
    objective = ObjectiveConfig(name, k, **settings)  # type: ignore[arg-type]
    check_effective(
        Config(objective=objective, explicit_keys=frozenset(f"objective.{key}" for key in ("name", *settings)))
    )
    return objective


def build_eval_config(method: str, k: int | None, ais_steps: int | None) -> EvalConfig:
    """An evaluation on its own, for one call. None stands for the method's default."""
    settings: dict[str, Any] = {"k": DEFAULT_EVAL_K.get(method, 1) if k is None else k, "method": method}
    settings |= {} if ais_steps is None else {"ais_steps": ais_steps}
    check_effective(
        config := Config(eval=EvalConfig(**settings), explicit_keys=frozenset(f"eval.{key}" for key in settings))
    )
    return config.eval


def check_effective(config: Config) -> None:
    """Refuse a setting that the user gave and that would be ignored."""
    for key in sorted(config.explicit_keys & CONDITIONS.keys()):
        condition, has_effect = CONDITIONS[key]
        if not has_effect(config):
            raise UserError(f"{key} has no effect here: it needs {condition}")
    name, is_single_group = config.objective.name, config.objective.m == 1 and "objective.m" not in config.explicit_keys
    if name in ("miwae", "piwae") and is_single_group and "objective.name" in config.explicit_keys:
        raise UserError(f"objective.name {name} needs objective.m, the group count; at 1 it is plain iwae")


def _adapt_inherited(values: dict[str, Any]) -> dict[str, Any]:
    """Replacements for values of a preset or a stored config that the other settings have made invalid."""
    name, k, adapted = values["objective.name"], values["objective.k"] or 1, dict[str, Any]()
    if name not in ("iwae", "dreg") or (values["objective.resample"] or 0) > k:
        adapted["objective.resample"] = 0
    if name not in ("miwae", "piwae"):
        adapted["objective.m"] = 1
    if values["objective.early_share"] and (values["objective.early_k"] or 0) > k:
        adapted["objective.early_k"] = k
    if values["model.likelihood"] in ("gaussian", "logistic", "mixed"):
        adapted["data.binarize"] = "none"
    widths, layer_count = values["model.widths"] or (), len(values["model.latents"] or ())
    if len(widths) > 1 and layer_count:
        adapted["model.widths"] = (widths + widths[-1:] * layer_count)[:layer_count]
    return adapted


def _parse_values(options: dict[str, Any]) -> dict[str, Any]:
    values = dict(options)
    for key, value in options.items():
        if key in TEXT_KEYS and isinstance(value, str | int | float | os.PathLike):
            values[key] = str(value)  # text stays text, even where it looks like YAML
            if key in DATA_PATH_KEYS and value != "":
                values[key] = os.path.abspath(os.path.expanduser(str(value)))
        elif value is not None:
            values[key] = _get_parser().parse_object({key: value}, defaults=False)[key]
    return values


@cache
def _get_parser() -> Parser:
    parser = Parser()
    parser.add_settings("")
    return parser


def _suggest_key(key: str) -> str:
    return "".join(f"; did you mean {near}?" for near in get_close_matches(key, SPECS, n=1) if near != key)
