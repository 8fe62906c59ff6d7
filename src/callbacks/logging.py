"""Logs a callback's values beside Lightning's own, without the cost of `self.log`."""

import torch
from lightning import Trainer


def is_due(trainer: Trainer) -> bool:
    """After a batch: whether it completed the first update, one that Lightning logs, or an epoch."""
    if trainer.fit_loop._should_accumulate():
        return False
    is_first = trainer.fit_loop.epoch_loop._batches_that_stepped == 0
    return is_first or trainer._logger_connector.should_update_logs or trainer.is_last_batch


def log_values(trainer: Trainer, values: dict[str, float]) -> None:
    """Does what Lightning's LearningRateMonitor does, so the step is the one that `self.log` uses."""
    for logger in trainer.loggers:
        logger.log_metrics(values, step=trainer.fit_loop.epoch_loop._batches_that_stepped)
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in values.items()})
