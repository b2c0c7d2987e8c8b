"""Arguments in, one call out. A user's error becomes one line and an exit code."""

# A typing error fails before torch is imported.
__lazy_modules__ = [
    "iwae_dist.api.functions",
    "iwae_dist.cli.generation",
    "iwae_dist.cli.scoring",
    "iwae_dist.reports.commands",
]

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from iwae_dist.api.functions import choose_preset, train, train_grid
from iwae_dist.cli.generation import encode, impute, interpolate, reconstruct, sample
from iwae_dist.cli.grid import expand_grid
from iwae_dist.cli.parser import COMMANDS, build_parser, format_help
from iwae_dist.cli.scoring import bdmc, evaluate
from iwae_dist.errors import StopRequested, UserError, format_error
from iwae_dist.presets import read_sweep_options, resolve_config
from iwae_dist.reports.commands import report, sync

REPORT_DELAY_SECONDS = 5


def run(argv: list[str]) -> None:
    command, *argv = argv or [""]
    if command in ("-h", "--help"):
        print(format_help())
        return
    if command not in COMMANDS:
        raise UserError(f"the command must be one of {', '.join(COMMANDS)}, not {command!r}")
    arguments = dict(build_parser(command).parse_args(argv).items())
    if command == "train":
        arguments |= read_sweep_options()
        source = arguments.pop("config")
        config = resolve_config(source, arguments)
        train(config if source or not config.data.path else resolve_config(choose_preset(arguments), arguments))
    elif command == "grid":
        runs_per_device, params = arguments.pop("runs_per_device"), arguments.pop("param")
        out, configs = expand_grid(arguments.pop("config"), arguments, params)
        train_grid(configs, out, None if runs_per_device == "auto" else runs_per_device)
    elif command == "report":
        report(**arguments)
    elif command == "sync":
        sync(**arguments)
    else:
        options = {key: arguments.pop(key) for key in list(arguments) if "." in key}
        functions: list[Callable[..., None]] = [evaluate, bdmc, sample, reconstruct, interpolate, impute, encode]
        {function.__name__: function for function in functions}[command](**arguments, options=options)


def main() -> NoReturn:
    os.environ.setdefault("WANDB_SILENT", "true")
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the shell
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        getattr(sys, name).reconfigure(errors="backslashreplace")  # a file name need not be valid Unicode
    try:
        run(sys.argv[1:])
        _exit(0)
    except KeyboardInterrupt:
        _exit(130)
    except (UserError, StopRequested, OSError) as error:
        # Usually every rank has the same error. Once the first has reported it, the launcher ends the rest.
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(REPORT_DELAY_SECONDS)
            if isinstance(error, StopRequested):  # all ranks stop together, so rank 0 has reported it
                _exit(error.exit_code)
        with suppress(OSError):
            print(f"iwae-dist: {error if isinstance(error, OSError) else format_error(error)}", file=sys.stderr)
        _exit(getattr(error, "exit_code", 1))


def _exit(code: int) -> NoReturn:
    """Every file is closed by now. Exit handlers would wait on a dead wandb server or a lost rank."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(code)
