"""Finds evaluations that nobody announced, among the forward passes that lead to no update."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ..events import Rule
from ..findings import Report
from ..hooks import Hook, entry_points
from ..observer import Observer
from .modes import flag_train_mode, in_train_mode


class PassesOutsideSteps(Rule):
    """Where the steps are known, as in Lightning, a pass without autograd between them is an evaluation."""

    def __init__(self, run: Observer, report: Report) -> None:
        super().__init__(run, report)
        self.is_in_step = False
        self._hooks = ExitStack()
        parts = [part for child in run.model.children() for part in entry_points(child)]
        for part in parts:
            if next(part.parameters(), None) is not None:
                self._hooks.enter_context(part.register_forward_pre_hook(Hook(self._before_pass)))

    def _before_pass(self, part: nn.Module, args: Any) -> None:
        if self.is_in_step or not part.training or torch.is_grad_enabled():
            return
        if self.report.wants("train-mode-evaluation") and (layers := in_train_mode(self.run, part)):
            flag_train_mode(self, layers)

    def close(self) -> None:
        self._hooks.close()
