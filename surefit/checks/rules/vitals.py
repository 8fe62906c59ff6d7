"""What recovery sees of a run, and the updates that it leaves out."""

import math
from statistics import fmean
from typing import Any

from ..distributed import gather
from ..events import Backward, Record, Update
from ..health import Health
from ..rule import Rule
from ..scored import scored_in
from .curves import classes_in


class Vitals(Rule):
    """Feeds `health` with what all processes have seen, so that they come to one verdict."""

    health: Health

    def start(self) -> None:
        self.is_evaluating = False
        self._unread: list[tuple[int, float, float, int]] = []

    def before_batch(self, batch: Any, index: int) -> None:
        self.is_evaluating = False

    def before_evaluation(self, part: Any) -> None:
        self.is_evaluating = True

    def inspect_backward(self, backward: Backward) -> None:
        if not self.health.recent:
            classes = classes_in(backward.nodes)
            self.health.collapse.chance = math.log(classes) if classes else None
            self.health.jump.has_fixed_targets = bool(
                self.run.plan.batches_per_epoch or scored_in(backward.nodes)
            )

    def on_records(self, records: list[Record]) -> None:
        index = self.run.optimizers.index
        self._unread += [(each.step, each.loss or 0.0, each.norm, index(each.optimizer)) for each in records]

    def read(self, before: float = math.inf) -> Health:
        """Takes in the updates so far. Every process must call it."""
        unread, self._unread = self._unread, []
        for same in zip(*gather(unread), strict=False):
            (step, _, norm, optimizer), loss = same[0], fmean(each[1] for each in same)
            if step < before and math.isfinite(loss + norm):
                self.health.add((step, loss, norm), optimizer)
        return self.health

    def loss_of(self, update: Update) -> float:
        """The mean over the batches and processes of the update in progress."""
        own = [float(each) for each in self.run.losses] or [0.0]
        return sum(means := gather(sum(own) / len(own))) / len(means)
