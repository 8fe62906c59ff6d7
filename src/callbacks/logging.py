"""Logs a callback's values beside Lightning's own, without the cost of `self.log`."""

from pathlib import Path

import torch
from lightning import Trainer


def is_due(trainer: Trainer) -> bool:
    """After a batch: whether it completed the first update, one that Lightning logs, or an epoch."""
    loop = trainer.fit_loop.epoch_loop
    done, interval = loop._batches_that_stepped, trainer.log_every_n_steps  # type: ignore[attr-defined]
    is_logged = done == 0 or (interval and (done + 1) % interval == 0) or loop.batch_progress.is_last_batch
    return bool(is_logged or trainer.should_stop) and not loop._should_accumulate()


def log_values(trainer: Trainer, values: dict[str, float], step: int | None = None) -> None:
    """Does what Lightning's LearningRateMonitor does, so the step is the one that `self.log` uses."""
    step = trainer.fit_loop.epoch_loop._batches_that_stepped if step is None else step
    for logger in trainer.loggers:
        logger.log_metrics(values, step=step)
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in values.items()})


def folder_of(trainer: Trainer) -> Path:
    """Where a callback puts its files. `trainer.log_dir` would wait for the other processes."""
    logger = trainer.logger if trainer.is_global_zero else None
    return Path((logger and logger.log_dir) or trainer.default_root_dir)
