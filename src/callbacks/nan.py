import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from inspect import signature
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.strategies import ParallelStrategy

from src.callbacks.guard import Guard, evaluation_losses, loss_in, share_findings
from src.callbacks.logging import folder_of
from src.checks.codes import Severity
from src.checks.events import Rule
from src.checks.observer import Observer
from src.checks.randomness import TorchRandomState
from src.checks.replay import Pass
from src.checks.rules.latch import LatchedNonFinite, can_latch
from src.checks.rules.non_finite import NonFinite
from src.checks.tensors import is_finite, tensors_in
from src.errors import require


class NaNGuard(Guard):
    """Keeps NaN and Inf out of the weights, and says where they came from.

    Args:
        ignore: Codes of findings to silence.
        severity: New severities by code.
        max_skips: How many non-finite updates to skip before the run is stopped. A skipped update leaves
            weights, optimiser state and BatchNorm statistics as they were.
        latch: Judge updates on the device, and read the verdict when logging. Unless set, on CUDA only.
            It needs fused optimisers in one process, and no skipping or fp16 scaler.
    """

    def __init__(
        self,
        ignore: Sequence[str] = (),
        severity: Mapping[str, Severity] | None = None,
        max_skips: int = 0,
        latch: bool | None = None,
    ) -> None:
        super().__init__(ignore, severity)
        require(max_skips >= 0, f"max_skips must be 0 or more, not {max_skips}.")
        self.max_skips, self.latch = max_skips, latch
        self._skipped = 0
        self._saves_batch = True
        self._rule: NonFinite | None = None
        self._suspect: Pass | None = None  # of this evaluation: a batch that holds a NaN, or else the first

    @property
    def skipped(self) -> int:
        """How many updates have been left out."""
        return self._skipped if self._rule is None else self._rule.skips

    def _rules(self, run: Observer, trainer: Trainer) -> list[Rule]:
        self._rule = self._new_rule(run, trainer)
        self._rule.repeat = _repeater(trainer, trainer.lightning_module.training_step)
        return [self._rule]

    def _new_rule(self, run: Observer, trainer: Trainer) -> NonFinite:
        folder = folder_of(trainer) if self._saves_batch else None
        if self._latches(run, trainer):
            return LatchedNonFinite(run, self._report, folder)
        rule = NonFinite(run, self._report, self.max_skips, folder)
        rule.skips = self.skipped
        return rule

    def _latches(self, run: Observer, trainer: Trainer) -> bool:
        is_wanted = trainer.strategy.root_device.type == "cuda" if self.latch is None else self.latch
        skips = self.max_skips or getattr(trainer.precision_plugin, "scaler", None) is not None
        return is_wanted and not skips and can_latch(run.optimizers, self._report)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None and self._run.reads_late:  # or the validation would take the blame
            with torch.inference_mode(False):
                self._run.flush()

    # A NaN in evaluation spares the weights, but no checkpoint would ever count as the best.

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        step = pl_module.test_step if trainer.testing else pl_module.validation_step
        loss = loss_in(outputs)
        if loss is not None and not math.isfinite(loss.item()):
            self._explain(trainer, loss.item(), [_pass(trainer, step, batch, batch_idx)])
        elif loss is None and (self._suspect is None or not all(is_finite(t) for _, t in tensors_in(batch))):
            self._suspect = _pass(trainer, step, batch, batch_idx)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        suspect, self._suspect = self._suspect, None
        for loss in evaluation_losses(trainer).values():
            if not math.isfinite(loss):
                self._explain(trainer, loss, [suspect] if suspect else [])
        share_findings(trainer)

    on_test_batch_end = on_validation_batch_end
    on_test_end = on_validation_end

    def _explain(self, trainer: Trainer, loss: float, passes: list[Pass]) -> None:
        run = Observer(trainer.lightning_module, [], updates_done=trainer.global_step, is_training=False)
        rule = self._rule or self._new_rule(run, trainer)
        rule.explain_loss(loss, passes, None, "test" if trainer.testing else "validation")

    def _leave_run(self) -> None:
        self._skipped = self.skipped
        self._rule = self._suspect = None
        super()._leave_run()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"skipped": self.skipped}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._skipped = state_dict["skipped"]


def _repeater(trainer: Trainer, step: Callable[..., Any]) -> Callable[[Any, int], Any]:
    def repeat(batch: Any, batch_idx: int) -> Any:
        with rehearsal(trainer), trainer.precision_plugin.train_step_context():
            return call_step(step, batch, batch_idx)

    return repeat


def _pass(trainer: Trainer, step: Callable[..., Any], batch: Any, batch_idx: int) -> Pass:
    return Pass(batch_idx, batch, TorchRandomState(trainer.strategy.root_device), _repeater(trainer, step))


def call_step(step: Callable[..., Any], batch: Any, batch_idx: int = 0) -> Any:
    """Calls a training or validation step, in which the batch's index is optional."""
    return step(batch, batch_idx) if len(signature(step).parameters) > 1 else step(batch)


@contextmanager
def rehearsal(trainer: Trainer) -> Iterator[None]:
    """Lets a step run without logging or updating anything, under manual optimisation too."""
    module = trainer.lightning_module
    for optimizer in trainer.optimizers:
        module.untoggle_optimizer(optimizer)
    silenced = [(module, "log"), (module, "log_dict"), (trainer.strategy, "optimizer_step")]
    with ExitStack() as stack:
        if isinstance(trainer.strategy, ParallelStrategy):  # the other processes are not replaying
            stack.enter_context(trainer.strategy.block_backward_sync())
        for owner, name in silenced:
            vars(owner)[name] = lambda *args, **kwargs: None
            stack.callback(vars(owner).pop, name)
        yield
