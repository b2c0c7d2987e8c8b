"""The commands that score a model, on any number of ranks: evaluate and bdmc."""

import json as json_module
import sys
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from iwae_dist.checkpointing.sources import open_checkpoint
from iwae_dist.cli.command import MAX_BLOCK_VALUES, Command, Options
from iwae_dist.cli.files import write_table
from iwae_dist.errors import UserError
from iwae_dist.evaluation.bdmc import run_bdmc
from iwae_dist.evaluation.evaluator import Evaluator
from iwae_dist.runtime.compilation import GPU_EVALUATION_REASON
from iwae_dist.runtime.distributed import init_distributed
from iwae_dist.tracking.console import Console


def evaluate(checkpoint: str, options: Options, seed: int, split: str | None, scores: str | None, json: bool) -> None:
    with init_distributed() as context, closing(Console(not context.is_main, sys.stderr if json else None)) as console:
        stored = context.run_on_main(lambda: open_checkpoint(checkpoint, options.get("wandb.mode", "auto")))
        command = Command(stored, options, context.device, seed)
        scores_path = context.run_on_main(lambda: None if scores is None else command.check_output(scores, ".csv"))
        config, selection = command.config, command.select_rows(split)
        context.require_equal("the data", [part.digest for part in selection.parts.values()])
        precision = context.resolve_precision(config.train.precision)
        # Unless --split says otherwise, the metric covers the held-out rows alone.
        splits = list(selection.parts)
        metric_splits = splits if split else splits[-1:]
        source = selection.parts[splits[-1]].source
        console.log_message(f"{context.describe()}, {precision}; {source.name}: {command.schema.describe()}")
        _log_eager_mode(console, config.train.compile, context.device)

        def score_splits(names: list[str]) -> tuple[dict[str, Any], Tensor]:
            limit_gb = config.data.device_gb if context.device.type == "cuda" else 0
            parts = [selection.parts[name].to(context.device, limit_gb) for name in names]
            evaluator = Evaluator(command.model, parts, config.eval, precision, context)
            console.start_bar(" and ".join(names), 0, sum(map(len, parts)))
            evaluator.warm_up(config.train.compile)
            evaluation = evaluator(seed, console.advance)
            return evaluator.build_results(evaluation), evaluation.log_likelihood

        results, log_likelihood = score_splits(metric_splits)
        results |= {
            "split": "all" if len(metric_splits) > 1 else metric_splits[0],
            "is_held_out": "train" not in metric_splits and selection.is_held_out,
            "excluded_examples": len(selection) - len(log_likelihood),
            "constant_dimensions": (stored.header["split"] or {}).get("constant_dimensions"),
        }
        console.log_results(results)
        if scores_path:
            if splits != metric_splits:
                log_likelihood = torch.cat([score_splits(splits[:-1])[1], log_likelihood])
            column = [f"{score:.6f}" for score in log_likelihood[selection.order].tolist()]
            context.run_on_main(lambda: write_table(scores_path, selection, len(selection), {"log_likelihood": column}))
        if json and context.is_main:
            print(json_module.dumps(results))


def bdmc(checkpoint: str, options: Options, seed: int, n: int, json: bool) -> None:
    with init_distributed() as context, closing(Console(not context.is_main, sys.stderr if json else None)) as console:
        stored = context.run_on_main(lambda: open_checkpoint(checkpoint, options.get("wandb.mode", "auto")))
        command = Command(stored, {**options, "eval.method": "ais"}, context.device, seed)
        config, precision = command.config, context.resolve_precision(command.config.train.precision)
        if not 2 <= n <= (limit := MAX_BLOCK_VALUES // command.model.size):
            raise UserError(f"--n must be between 2 and {limit} for this model, not {n}")
        console.log_message(f"{context.describe()}, {precision}; {n} examples sampled from the model")
        _log_eager_mode(console, config.train.compile, context.device)
        console.start_bar("annealing", 0, 2 * n)
        results = run_bdmc(
            command.model, n, config.eval, precision, config.train.compile, seed, context, console.advance
        )
        console.log_bdmc(results)
        if json and context.is_main:
            print(json_module.dumps(results))


def _log_eager_mode(console: Console, compile_mode: str | bool, device: torch.device) -> None:
    if compile_mode is True and device.type == "cuda":
        console.log_message(f"continuing in eager mode; {GPU_EVALUATION_REASON}")
