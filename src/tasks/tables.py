"""The tasks for a net that is an ensemble. Its members learn apart, and are evaluated together."""

from typing import Any

from torch import Tensor

from src.tasks.classification import Classification
from src.tasks.regression import Regression


class TableClassification(Classification):
    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self.loss(*_every_member(self.net, *batch))


class TableRegression(Regression):
    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        outputs, targets = _every_member(self.net, *batch)
        return self.loss(self.in_units(outputs).squeeze(1), targets)


def _every_member(net: Any, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    outputs = net.members(inputs) if hasattr(net, "members") else net(inputs)[None]
    return outputs.flatten(0, 1), targets.repeat(len(outputs))
