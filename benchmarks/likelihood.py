"""Each likelihood method on a model's first test examples, against a long AIS run: `likelihood.py RUN_DIR`."""

import argparse
import math

import torch
from common import DEVICE, PRECISION, print_heading, print_row, read_clock

from iwae_dist.api.functions import restore_model
from iwae_dist.checkpointing.sources import open_checkpoint
from iwae_dist.config import DEFAULT_EVAL_K, EvalConfig
from iwae_dist.estimators.methods import build_sampler
from iwae_dist.estimators.objectives import log_mean_exp
from iwae_dist.evaluation.selection import select_own_rows
from iwae_dist.runtime.cpu import configure_cpu_runtime

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run")
parser.add_argument("--examples", type=int, default=100)
parser.add_argument("--ais_steps", type=int, default=1000)
arguments = parser.parse_args()

checkpoint = open_checkpoint(arguments.run)
model = restore_model(checkpoint, None).to(DEVICE)
examples = select_own_rows(checkpoint, checkpoint.schema, checkpoint.data_config, "test").parts["test"]
x, key = examples.get_inputs(torch.arange(arguments.examples, device=DEVICE))
configs = [EvalConfig(DEFAULT_EVAL_K["ais"], "ais", arguments.ais_steps), EvalConfig(), EvalConfig(50_000)]
configs += [EvalConfig(k, "adaptive") for k in (DEFAULT_EVAL_K["adaptive"], 1000)]

print_heading("method", "k", "NLL", "above AIS", "ms an example, compiled")
baseline = None
with configure_cpu_runtime():
    for config in configs:
        sampler = build_sampler(model, config, PRECISION, len(x))
        sampler.compile(True, len(x))
        start, rounds = read_clock(), zip(x.split(sampler.round_rows), key.split(sampler.round_rows), strict=True)
        scores = torch.cat([log_mean_exp(sampler.sample_terms(*pair).sum(0)) for pair in rounds])
        milliseconds, baseline = 1e3 * (read_clock() - start) / len(x), scores if baseline is None else baseline
        error = f"{(baseline - scores).mean():.3f} ± {(baseline - scores).std() / math.sqrt(len(x)):.3f}"
        print_row(config.method, f"{config.k:,}", f"{-scores.mean():.3f}", error, f"{milliseconds:.2f}")
