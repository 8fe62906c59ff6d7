import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from lightning import LightningModule, Trainer

from src.callbacks.guard import Guard
from src.callbacks.logging import is_due, log_values
from src.checks.codes import Severity
from src.checks.events import Rule, Update
from src.checks.findings import Report
from src.checks.observer import Observer
from src.errors import require


class GradNormLogger(Guard):
    """Logs the true gradient norm: unscaled, accumulated, and before clipping.

    At each logging step it writes grad/norm for that update, and grad/norm_max and grad/clipped (the share
    of updates that clipping shortened) for the updates since the last. With several optimisers the prefixes
    are grad0, grad1 and so on. Each layer's norm goes to grad_layer/NAME.

    Args:
        ignore: Codes of findings to silence.
        severity: New severities by code.
        layer_interval: The updates between two records of every layer's norm. 0 turns them off.
    """

    def __init__(
        self,
        ignore: Sequence[str] = (),
        severity: Mapping[str, Severity] | None = None,
        layer_interval: int = 100,
    ) -> None:
        super().__init__(ignore, severity)
        require(layer_interval >= 0, f"layer_interval must be 0 or more, not {layer_interval}.")
        self.layer_interval = layer_interval
        self._recorder: _Recorder | None = None

    def _rules(self, run: Observer, trainer: Trainer) -> list[Rule]:
        run.detail_interval = self.layer_interval or None
        self._recorder = _Recorder(run, self._report)
        return [self._recorder]

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._recorder is not None and (self._recorder.layers or is_due(trainer)):
            values = self._recorder.take_layers() | (self._recorder.take_norms() if is_due(trainer) else {})
            if values:
                log_values(trainer, values)

    def _leave_run(self) -> None:
        self._recorder = None
        super()._leave_run()


class _Recorder(Rule):
    def __init__(self, run: Observer, report: Report) -> None:
        super().__init__(run, report)
        self.layers: dict[str, float] = {}
        self._updates: dict[int, list[tuple[float, float | None]]] = defaultdict(list)  # norm and limit

    def after_update(self, update: Update) -> None:
        if not update.parameters or not update.is_applied:
            return
        limit = update.clip.limit if update.clip and update.clip.is_norm else None
        self._updates[self.run.optimizers.index(update.optimizer)].append((update.norm, limit))
        interval, count = self.run.detail_interval, len(self.run.optimizers)
        if interval and (self.run.step <= count or self.run.step % interval < count):
            self.layers |= {
                f"grad_layer/{name}": norm for name, norm in self.run.norms_by_layer(update).items()
            }

    def take_layers(self) -> dict[str, float]:
        layers, self.layers = self.layers, {}
        return layers

    def take_norms(self) -> dict[str, float]:
        values = {}
        for index, updates in self._updates.items():
            prefix = f"grad{index}" if len(self.run.optimizers) > 1 else "grad"
            values[f"{prefix}/norm"], limit = updates[-1]
            values[f"{prefix}/norm_max"] = max(norm for norm, _ in updates)
            if limit is not None:
                values[f"{prefix}/clipped"] = sum(norm > (at or math.inf) for norm, at in updates) / len(
                    updates
                )
        self._updates.clear()
        return values
