"""Connects the rules in `checks` to a Trainer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import chain
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor

from src.callbacks.lean import LeanCallback
from src.callbacks.logging import is_due
from src.checks import Finding
from src.checks.codes import SEVERITIES, Severity
from src.checks.distributed import gather, highest, is_shared
from src.checks.events import Rule
from src.checks.findings import Report, announce
from src.checks.observer import Observer, Plan


class Guard(LeanCallback):
    """A callback that runs rules. The guards of a Trainer share one observer, which the first of them owns.

    Args:
        ignore: Codes of findings to silence.
        severity: New severities by code.
    """

    def __init__(self, ignore: Sequence[str] = (), severity: Mapping[str, Severity] | None = None) -> None:
        self._report = Report(ignore, severity)
        self._run: Observer | None = None
        self._owns_run = False

    @property
    def findings(self) -> list[Finding]:
        return self._report.findings

    def _rules(self, run: Observer, trainer: Trainer) -> list[Rule]:
        return []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._report.reported = set()  # a fault that stopped the last fit must stop this one too
        self._report.unshared = [] if is_shared() else None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._run = next((guard._run for guard in guards_of(trainer) if guard._run is not None), None)
        self._owns_run = self._run is None
        if self._run is None:
            schedulers: list[Any] = [config.scheduler for config in trainer.lr_scheduler_configs]
            self._run = Observer(
                pl_module, trainer.optimizers, schedulers, plan_of(trainer), trainer.global_step
            )
            self._run.loss_factor = lambda: trainer.accumulate_grad_batches
            self._run.start()
        for rule in self._rules(self._run, trainer):
            self._run.add(rule)
        for hook in ("on_train_batch_start", "on_train_batch_end"):
            if not self._owns_run and getattr(type(self), hook) is getattr(Guard, hook):
                setattr(self, hook, None)  # the owner tells every rule

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._run is not None and self._owns_run:
            if trainer.optimizers != self._run.optimizers:  # a common way to unfreeze: start afresh
                self._run.flush()
                self._restart(trainer, pl_module)
            self._run.begin_batch(batch, batch_idx)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._run is not None and self._owns_run:
            self._run.end_batch(is_logged=is_due(trainer))
            if self._report.unshared is not None:
                share_findings(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None and self._owns_run:
            self._run.finish()
            share_findings(trainer)
        self._leave_run()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._leave_run()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._leave_run()  # Lightning's Tuner ends a fit with neither of the hooks above

    def _restart(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for guard in guards_of(trainer):
            guard._leave_run()
        for guard in guards_of(trainer):
            guard.on_train_start(trainer, pl_module)

    def _leave_run(self) -> None:
        run, self._run = self._run, None
        vars(self).pop("on_train_batch_start", None)
        vars(self).pop("on_train_batch_end", None)
        if run is not None and self._owns_run:
            run.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"findings": [asdict(finding) for finding in self.findings]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for fields in state_dict["findings"]:
            finding = Finding(**fields)
            if finding not in self.findings and finding.severity != "error":
                self.findings.append(finding)
                self._report.reported.add(finding.code)


def guards_of(trainer: Trainer) -> list[Guard]:
    return [callback for callback in trainer.callbacks if isinstance(callback, Guard)]  # type: ignore[attr-defined]


def share_findings(trainer: Trainer) -> None:
    """What one process has found, all act on. Raised by one alone, it would leave the others waiting."""
    if not is_shared():
        return
    reports = [guard._report for guard in guards_of(trainer)]
    own = [(index, finding) for index, report in enumerate(reports) for finding in report.unshared or []]
    if not highest(bool(own)):
        return
    for index, finding in own:
        reports[index].withdraw(finding.code)
        reports[index].unshared = []
    # A NaN in one process's data is a NaN gradient in all the others, so causes go before symptoms.
    codes = list(SEVERITIES)
    for index, finding in sorted(
        chain(*gather(own)), key=lambda each: (codes.index(each[1].code), each[1].where is None)
    ):
        if reports[index].wants(finding.code):
            reports[index].findings.append(finding)
            reports[index].reported.add(finding.code)
            if trainer.is_global_zero or finding.severity == "error":
                announce(finding)


def loss_in(outputs: Any) -> Tensor | None:
    """The loss among what a step returned."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    return loss.detach() if torch.is_tensor(loss) and loss.numel() == 1 and loss.is_floating_point() else None


def evaluation_losses(trainer: Trainer) -> dict[str, float]:
    """The losses that the evaluation which has just ended logged."""
    results = trainer._results
    logged = results.metrics(on_step=False)["callback"] if results is not None else {}
    return {name: float(value) for name, value in logged.items() if "loss" in name.lower()}


def plan_of(trainer: Trainer) -> Plan:
    if math.isinf(trainer.num_training_batches):
        return Plan(scheduler_periods={config.scheduler: 2 for config in _stepped_by(trainer)})
    batches = int(trainer.num_training_batches)
    per_epoch = math.ceil(batches / trainer.accumulate_grad_batches)
    limits = [trainer.max_steps, per_epoch * (trainer.max_epochs or -1)]
    periods = {
        config.scheduler: config.frequency * (per_epoch if config.interval == "epoch" else 1)
        for config in _stepped_by(trainer)
    }
    return Plan(min((limit for limit in limits if limit > 0), default=None), batches, per_epoch, periods)


def _stepped_by(trainer: Trainer) -> list[Any]:
    return trainer.lr_scheduler_configs if trainer.lightning_module.automatic_optimization else []
