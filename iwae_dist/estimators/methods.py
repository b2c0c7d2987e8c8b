"""`eval.method` to its sampler of log-weights."""

from iwae_dist.config import EvalConfig
from iwae_dist.estimators.adaptive import AdaptiveSampler
from iwae_dist.estimators.ais import AnnealedSampler
from iwae_dist.estimators.importance import ImportanceSampler
from iwae_dist.model.iwae import IWAE

type Sampler = ImportanceSampler | AdaptiveSampler | AnnealedSampler


def build_sampler(model: IWAE, config: EvalConfig, precision: str, example_count: int) -> Sampler:
    match config.method:
        case "importance":
            return ImportanceSampler(model, config.k, precision, example_count)
        case "adaptive":
            return AdaptiveSampler(model, config.k, precision, example_count)
        case "ais":
            return AnnealedSampler(model, config.k, precision, example_count, config.ais_steps)
