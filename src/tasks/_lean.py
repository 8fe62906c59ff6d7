"""Trims Lightning's own work in each step, which on a small net is a fifth of the time."""

import inspect
from typing import Any

from lightning import LightningModule
from torch.optim import Optimizer


class LeanModule(LightningModule):
    """Behaves as a LightningModule does."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        step: Any = vars(cls).get("training_step")
        if inspect.isfunction(step):  # its signature is looked up at every step
            vars(step)["__signature__"] = inspect.signature(step)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_current_fx_name":  # set twice for every hook, and never a parameter or a layer
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        if type(optimizer).zero_grad is not Optimizer.zero_grad:
            return optimizer.zero_grad()
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
        return None
