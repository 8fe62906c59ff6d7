from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor

from src.callbacks.guard import Guard, evaluation_losses, loss_in, share_findings
from src.checks.codes import Severity
from src.checks.events import Rule
from src.checks.observer import Observer
from src.checks.rules import LEARNING_RULES
from src.checks.rules.curves import Overfitting
from src.checks.rules.loss_inputs import LossInputs
from src.checks.rules.shuffling import Shuffling


class LearningGuard(Guard):
    """Names what keeps a model from learning: a misfed loss, dead layers, sorted data, bad curves."""

    def __init__(self, ignore: Sequence[str] = (), severity: Mapping[str, Severity] | None = None) -> None:
        super().__init__(ignore, severity)
        self._validation_losses: list[Tensor] = []

    def _rules(self, run: Observer, trainer: Trainer) -> list[Rule]:
        rules = (Shuffling, LossInputs, *LEARNING_RULES, Overfitting)
        return [rule(run, self._report) for rule in rules]

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        if self._run is not None and (loss := loss_in(outputs)) is not None:
            self._validation_losses.append(loss)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        returned, self._validation_losses = self._validation_losses, []
        if self._run is None:
            return
        self._run.flush()
        if logged := evaluation_losses(trainer):
            self._run.emit("on_validation_loss", logged[min(logged, key=len)])  # val_loss before val_loss_kl
        elif returned:
            self._run.emit("on_validation_loss", torch.stack(returned).float().mean().item())
        share_findings(trainer)
