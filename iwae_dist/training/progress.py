"""Where a run stands. Every rank holds the same copy, and checkpoints store it."""

from dataclasses import dataclass, field
from typing import Any

DIVERGENCE_FRACTION = 0.1


@dataclass
class Progress:
    step: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)  # a row for each validated epoch
    initial: dict[str, Any] | None = None  # the row of a parent's weights, as epoch 0
    bound_sum: float = 0.0  # these three cover the current epoch so far
    examples: float = 0.0
    epoch_seconds: float = 0.0
    seconds: float = 0.0  # of training, over all starts
    warm_up_seconds: float = 0.0  # the part of them spent before each start's first step

    @property
    def epoch(self) -> int:
        return len(self.history)

    @property
    def best(self) -> dict[str, Any]:
        """The row with the lowest validation NLL."""
        return min([*filter(None, [self.initial]), *self.history], key=lambda row: row["validation_nll"], default={})

    @property
    def has_diverged(self) -> bool:
        """Whether the validation NLL ended far above its lowest value."""
        lowest = self.best["validation_nll"]
        return self.history[-1]["validation_nll"] > lowest + DIVERGENCE_FRACTION * max(abs(lowest), 10)
