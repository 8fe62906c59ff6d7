"""Writes and reads checkpoints."""

import io
import math
from pathlib import Path
from typing import Any, Literal

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from src.callbacks.lean import LeanCallback
from src.checks import Finding, TrainingFault
from src.checks.tensors import is_finite
from src.errors import InputError, require, suggest
from src.runs.folder import FORMAT, RunFolder, write_atomically
from src.tasks import Task

_USUAL_MONITORS = ("val/loss", "val_loss")


class Checkpoints(LeanCallback, Checkpoint):
    """Keeps last.ckpt, after every epoch, and best.ckpt.

    Args:
        folder: The run's folder.
        blueprint: How to rebuild the model and the data. It is stored in every checkpoint.
        monitor: The metric that picks best.ckpt. Unless set, the validation loss.
        mode: Whether that metric is best at its min or its max. Unless set, what the metric says.
    """

    def __init__(
        self,
        folder: RunFolder,
        blueprint: dict[str, Any],
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
    ) -> None:
        self.folder, self.blueprint, self.monitor, self.mode = folder, blueprint, monitor, mode
        self.best_metrics: dict[str, float] = {}
        self._best_score: float | None = None

    @property
    def best_model_path(self) -> str:
        return str(self.folder.best) if self.folder.best.exists() else ""

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        # Lightning validates only when one is due, so the last weights might never compete for best.
        if 0 < trainer.max_steps <= trainer.global_step:
            trainer.should_stop = True
        if trainer.should_stop or (trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs):
            trainer.check_val_every_n_epoch, trainer.val_check_batch = None, 1

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            return
        metrics = {
            name: float(value)
            for name, value in trainer.callback_metrics.items()
            if name.startswith(("val", "eval"))
        }
        score = self._score(trainer)
        if score is None or self._best_score is None or score <= self._best_score:
            self._best_score, self.best_metrics = score, metrics
            self._save(trainer, self.folder.best)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer, self.folder.last)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._best_score is None and not self.best_metrics:
            self._save(trainer, self.folder.best)

    def _score(self, trainer: Trainer) -> float | None:
        """Lower is better."""
        logged = trainer.callback_metrics
        name = self.monitor or next((name for name in _USUAL_MONITORS if name in logged), None)
        if name is None:
            return None
        require(
            name in logged, f"checkpoints.monitor is {name!r}, which is not logged. {suggest(name, logged)}"
        )
        self.mode = self.mode or _mode_of(name, trainer.lightning_module)
        value = float(logged[name]) * (1 if self.mode == "min" else -1)
        return trainer.strategy.broadcast(math.inf if math.isnan(value) else value)

    def _save(self, trainer: Trainer, path: Path) -> None:
        for name, weight in trainer.lightning_module.named_parameters():
            if not is_finite(weight):
                message = f"{name} holds NaN or Inf, so it was not written over {path.name}."
                fix = "turn NaNGuard on to find the cause. Most often the learning rate is too high."
                raise TrainingFault(
                    Finding("non-finite-gradient", "error", trainer.global_step, name, message, fix)
                )
        trainer.save_checkpoint(path, weights_only=False)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        hardware = {"device": trainer.strategy.root_device.type, "precision": trainer.precision}
        checkpoint["surefit"] = {"format": FORMAT, **self.blueprint, **hardware}
        # They repeat the blueprint, and can hold objects that would not load with weights_only=True.
        for key in ("hyper_parameters", "datamodule_hyper_parameters"):
            if not _is_plain(checkpoint.get(key)):
                del checkpoint[key]

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self._best_score, "best_metrics": self.best_metrics}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._best_score, self.best_metrics = state_dict["best_score"], state_dict["best_metrics"]


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own save goes through the temporary folder, and is not atomic from another file system."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        content = io.BytesIO()
        torch.save(checkpoint, content)
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            return write_atomically(Path(path), content.getbuffer())
        except OSError as error:
            raise InputError(
                f"Cannot write {path}: {error.strerror}. Any earlier checkpoint is whole."
            ) from error


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Reads a checkpoint of this project, and runs no code from it."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can raise anything
        raise InputError(f"{path} is damaged, or holds more than tensors and plain values.") from error
    require(
        isinstance(checkpoint, dict) and "surefit" in checkpoint,
        f"{path} was not written by `fit`, so it does not say which model it is for. "
        "Build the task, and use its load_from_checkpoint or load_state_dict.",
    )
    written = checkpoint["surefit"]["format"]
    require(
        written <= FORMAT, f"{path} has format {written}, and this version reads up to {FORMAT}. Upgrade."
    )
    return checkpoint


def _mode_of(monitor: str, model: LightningModule) -> Literal["min", "max"]:
    """Guessing from the name could keep the worst epoch without a word."""
    metrics = model.metrics() if isinstance(model, Task) else {}
    higher_is_better = getattr(metrics.get(monitor.removeprefix("val/")), "higher_is_better", None)
    require(
        higher_is_better is not None or "loss" in monitor,
        f"Is {monitor} best when low or when high? Set --checkpoints.mode to min or max.",
    )
    return "max" if higher_is_better else "min"


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in (str, int, float, bool, type(None))
