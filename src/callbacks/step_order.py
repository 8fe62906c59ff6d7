from typing import Any

from lightning import LightningModule, Trainer

from src.callbacks.guard import Guard, share_findings
from src.checks.events import Rule
from src.checks.observer import Observer
from src.checks.rules import LOOP_RULES
from src.checks.rules.modes import EvaluationMode
from src.checks.rules.passes import PassesOutsideSteps


class StepOrderGuard(Guard):
    """Stops a run whose gradients, optimiser, scheduler or module modes are handled in the wrong order."""

    _evaluation: EvaluationMode | None = None
    _was_random = False

    def _rules(self, run: Observer, trainer: Trainer) -> list[Rule]:
        return [rule(run, self._report) for rule in (*LOOP_RULES, PassesOutsideSteps)]

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._run.inspect()  # layers are usually unfrozen here

    # Evaluation is also checked before training starts, and in `validate` and `test`.

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = self._run or Observer(pl_module, [], updates_done=trainer.global_step, is_training=False)
        self._evaluation = EvaluationMode(run, self._report, self._was_random)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        if self._evaluation is not None:
            self._evaluation.before_evaluation(pl_module)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        if self._evaluation is not None:
            self._evaluation.after_evaluation(pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._evaluation is not None:
            self._evaluation.close()
            self._was_random = self._evaluation.is_random
        self._evaluation = None
        share_findings(trainer)

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_end = on_validation_end

    def _leave_run(self) -> None:
        if self._evaluation is not None:
            self._evaluation.close()
        self._evaluation = None
        super()._leave_run()
