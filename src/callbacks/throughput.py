from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any

from lightning import LightningModule, Trainer

from src.callbacks.guard import Guard
from src.callbacks.loader_advice import LoaderAdvice
from src.callbacks.logging import is_due, log_values
from src.checks.codes import Severity
from src.checks.tensors import tensors_in


class ThroughputLogger(Guard):
    """Logs lr, speed/samples_per_second and speed/data_wait, the share of the time spent between batches."""

    def __init__(self, ignore: Sequence[str] = (), severity: Mapping[str, Severity] | None = None) -> None:
        super().__init__(ignore, severity)
        self._clock: float | None = None
        self._waiting = self._computing = 0.0
        self._samples = self._batches = 0
        self._advice = LoaderAdvice(self._report)
        self._rates: dict[str, float] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._advice.check_settings(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._clock = None  # workers take a moment to start, and validation is not a wait for data

    on_validation_end = on_train_epoch_start

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        now = perf_counter()
        self._waiting += now - (self._clock or now)
        self._clock = now
        self._samples += samples_in(batch)
        self._batches += 1
        self._rates = learning_rates(trainer)  # the scheduler will have moved on by the end of the batch

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        now = perf_counter()
        self._computing += now - (self._clock or now)
        self._clock = now
        if is_due(trainer) and (seconds := self._waiting + self._computing):
            speed = {
                "speed/samples_per_second": self._samples * trainer.world_size / seconds,
                "speed/data_wait": self._waiting / seconds,
            }
            log_values(trainer, self._rates | speed)
            self._advice.add_window(self._batches, self._waiting, self._computing, trainer)
            self._batches = 0
            self._waiting = self._computing = 0.0
            self._samples = 0


def samples_in(batch: Any) -> int:
    return next((len(tensor) for _, tensor in tensors_in(batch) if tensor.ndim), 1)


def learning_rates(trainer: Trainer) -> dict[str, float]:
    """The highest rate of each optimiser."""
    return {
        f"lr{index}" if len(trainer.optimizers) > 1 else "lr": max(
            float(g.get("lr") or 0) for g in each.param_groups
        )
        for index, each in enumerate(trainer.optimizers)
    }
