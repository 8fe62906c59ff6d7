from collections.abc import Mapping
from time import perf_counter
from typing import Any

from lightning import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from src.callbacks.guard import Guard
from src.callbacks.loader_advice import LoaderAdvice
from src.callbacks.logging import log_values
from src.checks.events import Rule, Update
from src.checks.findings import Report
from src.checks.observer import Observer
from src.checks.tensors import tensors_in


class ThroughputLogger(Guard):
    """Logs lr, speed/samples_per_second and speed/data_wait, the share of the time spent between batches."""

    _stopwatch: "_Stopwatch | None" = None

    def _rules(self, run: Observer, trainer: Trainer) -> list[Rule]:
        self._stopwatch = _Stopwatch(run, self._report, trainer)
        return [self._stopwatch]

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._stopwatch is not None:
            self._stopwatch.clock = None  # workers take a moment to start, and validation is no wait for data

    on_validation_end = on_train_epoch_start

    def _leave_run(self) -> None:
        self._stopwatch = None
        super()._leave_run()


class _Stopwatch(Rule):
    def __init__(self, run: Observer, report: Report, trainer: Trainer) -> None:
        super().__init__(run, report)
        self.clock: float | None = None
        self._trainer = trainer
        self._waiting = self._computing = 0.0
        self._samples = self._batches = 0
        self._rates: dict[Optimizer, Any] = {}
        self._advice = LoaderAdvice(report)
        self._advice.check_settings(trainer)

    def before_batch(self, batch: Any, index: int) -> None:
        now = perf_counter()
        self._waiting += now - (self.clock or now)
        self.clock = now
        self._samples += samples_in(batch)
        self._batches += 1

    def before_update(self, update: Update) -> None:
        # The scheduler will have moved on by the end of the batch.
        self._rates[update.optimizer] = update.optimizer.param_groups[0].get("lr")

    def after_batch(self) -> None:
        now = perf_counter()
        self._computing += now - (self.clock or now)
        self.clock = now

    def after_logged_batch(self) -> None:
        seconds = self._waiting + self._computing
        speed = {
            "speed/samples_per_second": self._samples * self._trainer.world_size / seconds,
            "speed/data_wait": self._waiting / seconds,
        }
        log_values(self._trainer, learning_rates(self._trainer, self._rates) | speed)
        self._advice.add_window(self._batches, self._waiting, self._computing, self._trainer)
        self._waiting = self._computing = 0.0
        self._samples = self._batches = 0
        self.clock = None  # logging is no wait for data either


def samples_in(batch: Any) -> int:
    if type(batch) is list and isinstance(batch[0], Tensor) and batch[0].ndim:
        return batch[0].shape[0]
    return next((len(tensor) for _, tensor in tensors_in(batch) if tensor.ndim), 1)


def learning_rates(trainer: Trainer, used: Mapping[Optimizer, Any] | None = None) -> dict[str, float]:
    """The rate of each optimiser's first group: the one that it used, if given, or else its present one."""
    rates = [(used or {}).get(each, each.param_groups[0].get("lr")) for each in trainer.optimizers]
    return {f"lr{index}" if len(rates) > 1 else "lr": float(rate or 0) for index, rate in enumerate(rates)}
