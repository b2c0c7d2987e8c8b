"""The learning rate and the KL weight, as functions of the fraction of the run's steps that are complete."""

from iwae_dist.config import OptimizerConfig


def get_lr_factor(schedule: str, progress_fraction: float) -> float:
    """The learning rate over its peak."""
    if schedule == "linear":  # constant for a fifth, then down to zero
        return min(1.0, (1 - progress_fraction) / 0.8)
    if schedule == "stages":  # Burda et al.: stage i of eight lasts 3^i parts in 3280, at 10^(-i/7)
        stage = sum(progress_fraction * 3280 + 1e-9 >= (3**i - 1) / 2 for i in range(1, 8))
        return 10 ** (-stage / 7)
    return 1.0


def get_learning_rate(config: OptimizerConfig, progress_fraction: float) -> float:
    return config.lr * get_lr_factor(config.schedule, progress_fraction)


def get_kl_weight(warmup_fraction: float, progress_fraction: float) -> float:
    return 0.1 + 0.9 * progress_fraction / warmup_fraction if progress_fraction < warmup_fraction else 1.0
