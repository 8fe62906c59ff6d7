"""Keeps NaN and Inf out of the weights without making the host wait for the device."""

from collections.abc import Hashable
from dataclasses import replace
from itertools import count
from math import isfinite
from pathlib import Path

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..events import Backward, Record, Update
from ..findings import Report, log
from ..hooks import Hook
from ..observer import Observer
from ..replay import Pass
from ..tensors import map_tensors
from ..torch_internals import can_be_masked, mask_step
from .non_finite import CODES, NonFinite


def can_defer(optimizers: list[Optimizer], report: Report) -> bool:
    """Only a fused optimiser can be told on the device to leave an update out. The run must then stop."""
    are_fused = all(map(can_be_masked, optimizers))
    would_stop = all(report.wants(code) and report.stops(code) for code in CODES)
    return bool(optimizers) and are_fused and would_stop and report.unshared is None


class DeferredNonFinite(NonFinite):
    """The first bad update sets a flag on the device, which masks it and every later one.

    The flag also freezes the copies of the batch and the buffers. So when the host next reads the losses
    and norms, the model is as it was before that update, and the batch can be replayed.
    """

    def __init__(self, run: Observer, report: Report, folder: Path | None = None) -> None:
        super().__init__(run, report, folder=folder)
        run.reads_late = True
        self._is_set = torch.zeros((), dtype=torch.bool, device=self._device)
        self._copies: dict[Hashable, Tensor] = {}
        self._unread: dict[int, list[Pass]] = {}  # by step
        self._modes: dict[torch.nn.Module, bool] = {}
        # No checkpoint of any kind may be made from a model whose verdict is unread.
        self._hook = run.model.register_state_dict_pre_hook(Hook(lambda *_: run.flush()))

    def remember(self, forward: Pass) -> None:
        position = len(self._passes) if self._step_of_passes == self.run.step else 0
        places = count()
        batch = map_tensors(lambda each: self._copy((position, next(places)), each), forward.batch)
        super().remember(replace(forward, batch=batch))

    def before_backward(self, backward: Backward) -> None:
        """The loss is judged with its update. Reading it is left to inspections."""
        if self.run.is_inspecting:
            self._no_targets.is_empty(backward, self._passes[-1].batch if self._passes else None)

    def screen_update(self, update: Update) -> None:
        if update.scale is not None:  # the module has a scaler of its own, whose overflows are no fault
            self.check_loss(float(sum(self.run.losses)), None)
            super().screen_update(update)
        elif update.parameters and not self._is_screened_out(update):
            values = (update.gradients.norm, *self.run.losses)
            judged = torch.stack([torch.as_tensor(each, device=self._device).float() for each in values])
            self._is_set |= ~judged.isfinite().all()
            self._unread[self.run.step] = self._passes
            mask_step(update.optimizer, self._is_set)

    def after_update(self, update: Update) -> None:
        if update.scale is None:
            mask_step(update.optimizer, None)

    def close(self) -> None:
        for optimizer in self.run.optimizers:
            mask_step(optimizer, None)
        self._hook.remove()
        if self._failed_step is None and self._is_set:
            log.warning("An update was non-finite before this exception, and may be its cause.")
            self._restore_buffers()

    def _has_clean_buffers(self) -> bool:
        return bool(self._is_set)

    def on_records(self, records: list[Record]) -> None:
        for step, optimizer, loss, norm, _ in records:
            if isfinite(norm) and isfinite(loss or 0):
                self._healthy_updates += 1
                continue
            self._passes, self._failed_step = self._unread[step], step
            for module, mode in self._modes.items():  # a validation may have begun
                module.training = mode
            if loss is not None and not isfinite(loss):
                self.explain_loss(loss, self._passes, None)
            optimizer.zero_grad()
            self._explain_gradient(optimizer, norm, None)
        self._unread.clear()
        self._copies.clear()  # batches of many shapes would pile up

    def _copy(self, place: Hashable, tensor: Tensor) -> Tensor:
        """A copy that follows what comes to this place, until the flag is set."""
        if tensor.device != self._device or tensor.layout != torch.strided or tensor.is_nested:
            return tensor
        key = place, tensor.shape, tensor.dtype
        if key not in self._copies:
            self._copies[key] = tensor.detach().clone()
            return self._copies[key]
        return torch.where(self._is_set, self._copies[key], tensor.detach(), out=self._copies[key])

    def _copy_buffers(self) -> None:
        super()._copy_buffers()
        self._clean_buffers = [self._copy("buffers", values) for values in self._clean_buffers]
        if self.run.is_inspecting:
            self._modes = {module: module.training for module in self.run.model.modules()}
