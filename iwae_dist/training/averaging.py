"""A moving average of the weights at the ends of epochs, for validation and the saved model. No step depends on it.

A run that overfits has its best epoch while the learning rate is still high. The average removes that rate's noise.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor

from iwae_dist.config import TrainConfig
from iwae_dist.training.optimizer import FlatParameters


class WeightAverage:
    def __init__(self, groups: Iterable[FlatParameters], config: TrainConfig) -> None:
        self.config = config
        self.averages = {group: group.weights.detach().clone() for group in groups if config.averaging}

    @contextmanager
    def use_average(self, epoch: int) -> Iterator[None]:
        """Give the model the average that includes `epoch`, which has just ended, and then its own weights again."""
        originals = {group: group.weights.detach().clone() for group in self.averages}
        for group, average in self.averages.items():
            group.weights.detach().lerp_(average, self._get_decay(epoch))
        try:
            yield
        finally:
            for group, original in originals.items():
                group.weights.detach().copy_(original)

    def add_epoch(self, epoch: int) -> None:
        """Store the average. `use_average` does not, because a resumed run repeats an interrupted validation."""
        for group, average in self.averages.items():
            average.copy_(group.weights.detach().lerp(average, self._get_decay(epoch)))

    def get_state(self) -> dict[str, Tensor]:
        """Views of the averages, by their names in a checkpoint."""
        views = (group.unflatten(average) for group, average in self.averages.items())
        return {f"average/{name}": view for group_views in views for name, view in group_views.items()}

    def _get_decay(self, epoch: int) -> float:
        """The window is at most the remaining epochs, so that a run that improves to its end loses nothing to lag."""
        window = min(self.config.averaging * epoch, self.config.epochs - epoch + 1)
        return 1 - 1 / max(1, window)
