"""Turns what torch really does during training into events for the rules."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from . import graph, spies
from .events import Backward, Clip, Gradients, Record, Rule, Update
from .findings import listing
from .hooks import Hook, readable
from .tensors import parameter_names

_FIRST_INSPECTIONS = 5
_EARLY_INSPECTIONS = (10, 25, 50)  # much goes wrong early
_INSPECTION_INTERVAL = 100
_RECORDS_AT_ONCE = 50
_EVENTS = [name for name in vars(Rule) if not name.startswith("_") and name != "flag"]


@dataclass
class Plan:
    """What is known ahead about a run. A hand-written loop reveals little of it.

    Attributes:
        scheduler_periods: For each scheduler that is stepped for the user, the updates between its steps.
    """

    updates: int | None = None
    batches_per_epoch: int | None = None
    updates_per_epoch: int | None = None
    scheduler_periods: dict[LRScheduler, int] = field(default_factory=dict)


class Observer:
    """Listens to backward passes, clipping and optimiser steps, whoever makes them.

    Attributes:
        step: The number of the update in progress, from 1. Every optimiser's updates count.
        backwards: How many backward passes there have been.
        is_inspecting: Whether rules may spend time on this update.
        losses: Those of the update in progress.
        loss_factor: If set, the loss of each backward pass is added to `losses`, times this.
        detail_interval: Measure each parameter's gradient at every so many updates, besides inspections.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        schedulers: Sequence[LRScheduler] = (),
        plan: Plan | None = None,
        updates_done: int = 0,
        is_training: bool = True,
    ) -> None:
        self.model, self.optimizers, self.schedulers = model, list(optimizers), list(schedulers)
        self.plan = plan or Plan()
        self.step = updates_done + 1
        self.backwards = self.epochs_begun = 0
        self._loader_started = False
        self.detail_interval: int | None = None
        self.is_inspecting = True
        self.losses: list[float] = []
        self.loss_factor: Callable[[], float] | None = None
        self._records: list[Record] = []
        self.rules: list[Rule] = []
        self.reported: set[str] = set()
        self._handlers: dict[str, list[Callable[..., None]]] = {event: [] for event in _EVENTS}
        self._names: dict[Tensor, str] = {}
        self._cleanup = ExitStack()
        self._inspect_until = 0
        self.is_paused = False
        self._is_between_updates = not is_training
        self._measured: dict[Optimizer, Gradients] = {}
        self._clips: dict[Optimizer, Clip] = {}
        self._unscaled: set[Optimizer] = set()
        self._scale: float | None = None
        self._scaled: tuple[Any, Any] | None = None  # a scaled loss, and the loss itself
        self._update: Update | None = None
        self._gradient_counts: set[tuple[int, int]] = set()
        self.inspect(_FIRST_INSPECTIONS)

    def add(self, rule: Rule) -> None:
        self.rules.append(rule)
        self.reported |= rule.report.reported
        rule.report.reported = self.reported
        for event, handlers in self._handlers.items():
            if getattr(type(rule), event) is not getattr(Rule, event):
                handlers.append(getattr(rule, event))

    def start(self) -> None:
        self._cleanup.callback(spies.listen(self))
        for optimizer in self.optimizers:
            self._cleanup.enter_context(optimizer.register_step_pre_hook(self._before_step))
            self._cleanup.enter_context(optimizer.register_step_post_hook(self._after_step))

    def stop(self) -> None:
        self._cleanup.close()
        Hook.remove_copies()
        for close in self._handlers["close"]:
            close()

    def emit(self, event: str, *args: Any) -> None:
        if not self.is_paused:
            for handler in self._handlers[event]:
                handler(*args)

    def retire(self, handler: Callable[..., None]) -> None:
        """For a rule that has no more use for an event."""
        event = handler.__name__
        self._handlers[event] = [each for each in self._handlers[event] if each != handler]

    def observe(self, loss: float) -> None:
        """Takes the user's word for the loss from now on, in place of that of each backward pass."""
        if self.loss_factor is not None:
            self.loss_factor, self.losses = None, []
        self.losses.append(loss)
        self._is_between_updates = False

    def begin_batch(self, batch: Any, index: int) -> None:
        self._loader_started = index == 0
        for handler in self._handlers["before_batch"]:
            handler(batch, index)

    def end_batch(self, is_logged: bool) -> None:
        self.emit("after_batch")
        if is_logged:
            self.flush()
            self.emit("after_logged_batch")

    def flush(self) -> None:
        records, self._records = self._records, []
        if records:
            self.emit("on_records", records)

    def finish(self) -> None:
        self.flush()
        self.emit("finish")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For calls that are not steps of the run: a replay, or what torch does inside a call we watch."""
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused

    # What rules ask

    def inspect(self, updates: int = 1) -> None:
        """Asks for a close look at the next updates of each optimiser."""
        self._inspect_until = max(self._inspect_until, self.step - 1 + updates * len(self.optimizers))
        self.is_inspecting = True

    @property
    def reported_step(self) -> int:
        """The update in progress, or the one just done if the next has not begun."""
        return self.step - self._is_between_updates

    @property
    def epochs_done(self) -> float | None:
        """Never too many, even when a batch has several backward passes."""
        if not self.plan.batches_per_epoch:
            return None
        return min(self.backwards / self.plan.batches_per_epoch, self.epochs_begun)

    def names(self, parameters: Iterable[Tensor]) -> list[str]:
        parameters = list(parameters)
        if not all(p in self._names for p in parameters):
            self._names = parameter_names(self.model)
        return [self._names.get(p, f"a parameter of shape {list(p.shape)}") for p in parameters]

    def layer_of(self, parameter: Tensor) -> str:
        (name,) = self.names([parameter])
        return readable(name.rpartition(".")[0] or name)

    def norms_by_layer(self, update: Update) -> dict[str, float]:
        """Empty unless this update was measured in detail."""
        norms: dict[str, float] = {}
        for parameter, norm in (update.gradients.by_parameter or {}).items():
            layer = self.layer_of(parameter)
            norms[layer] = math.hypot(norms.get(layer, 0.0), norm)
        return norms

    def layer_before(self, node: graph.Node) -> str | None:
        parameter = graph.nearest_parameter(node)
        return None if parameter is None else self.layer_of(parameter)

    def subject(self, parameters: Sequence[Tensor]) -> tuple[str, str]:
        """The first name, for a finding's `where`, and all of them as a phrase."""
        names = self.names(parameters)
        return names[0], listing(names)

    # What the spies report

    def backward(self, call: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        loss = tensors[0] if isinstance(tensors, list | tuple) and tensors else tensors
        if self.is_paused or not isinstance(loss, Tensor):
            return call(tensors, *args, **kwargs)
        scaled, self._scaled = self._scaled, None
        loss = scaled[1] if scaled and scaled[0] is loss else loss
        backward = Backward(loss, loss.item() if loss.numel() == 1 else 0.0)
        if self.loss_factor is not None:
            self.losses.append(backward.value * self.loss_factor())
        self._is_between_updates = False
        self.emit("before_backward", backward)
        if self.is_inspecting:
            self.emit("inspect_backward", backward)
        self.is_paused = True  # activation checkpointing runs backward passes of its own
        try:
            call(tensors, *args, **kwargs)
        finally:
            self.is_paused = False
        self.backwards += 1
        if self._loader_started:
            self.epochs_begun, self._loader_started = self.epochs_begun + 1, False
        self._measured.clear()
        self._clips.clear()
        return self.emit("after_backward", backward)

    def clip_norm(
        self,
        call: Callable[..., Any],
        parameters: Any,
        max_norm: float,
        norm_type: float = 2.0,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        clip = Clip(_as_list(parameters), float(max_norm), is_norm=float(norm_type) == 2)
        return self._clip(
            clip, lambda: call(clip.parameters, max_norm, norm_type, *args, **kwargs), clip.is_norm
        )

    def clip_with_norm(
        self, call: Callable[..., Any], parameters: Any, max_norm: float, *args: Any, **kwargs: Any
    ) -> Any:
        if self.is_paused:  # the second half of clip_grad_norm_
            return call(parameters, max_norm, *args, **kwargs)
        clip = Clip(_as_list(parameters), float(max_norm), is_norm=True)
        return self._clip(clip, lambda: call(clip.parameters, max_norm, *args, **kwargs))

    def clip_value(
        self, call: Callable[..., Any], parameters: Any, clip_value: float, *args: Any, **kwargs: Any
    ) -> Any:
        clip = Clip(_as_list(parameters), float(clip_value), is_norm=False)
        return self._clip(clip, lambda: call(clip.parameters, clip_value, *args, **kwargs))

    def scaler_scale(self, call: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        scaled = call(scaler, outputs)
        self._scaled = scaled, outputs
        return scaled

    def scaler_unscale(self, call: Callable[..., None], scaler: Any, optimizer: Optimizer) -> None:
        self._note_unscale(scaler, optimizer)
        call(scaler, optimizer)

    def scaler_step(
        self, call: Callable[..., Any], scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        if self.is_paused or optimizer not in self.optimizers or not scaler.is_enabled():
            return call(scaler, optimizer, *args, **kwargs)
        self._note_unscale(scaler, optimizer)
        step, self._scale = self.step, scaler.get_scale()
        try:
            result = call(scaler, optimizer, *args, **kwargs)
            if self.step == step:  # the scaler saw an overflow and left the optimiser alone
                self._begin_update(optimizer)
                self._after_step(optimizer)
            return result
        finally:
            self._scale = None

    def loader_start(self, call: Callable[..., Any], loader: Any) -> Any:
        if not self.backwards and not self.is_paused and self.plan.updates is None:
            # Of the loaders started before the first backward pass, the longest is the training loader.
            self.plan.batches_per_epoch = max(self.plan.batches_per_epoch or 0, _length(loader)) or None
        self._loader_started |= not self.is_paused and _length(loader) == self.plan.batches_per_epoch
        return call(loader)

    def _clip(self, clip: Clip, call: Callable[[], Any], returns_norm: bool = False) -> Any:
        if self.is_paused:
            return call()
        self.emit("before_clip", clip)
        clipped = set(map(id, clip.parameters))
        reuse_for = None
        for optimizer in self.optimizers:
            own = with_gradients(optimizer)
            if clipped.isdisjoint(map(id, own)):
                continue
            if math.isfinite(clip.limit):
                self._clips[optimizer] = clip
            if optimizer in self._measured:
                continue
            if returns_norm and not self._wants_detail and self._covers_only(clip, clipped, own):
                reuse_for = optimizer
            else:
                self._measured[optimizer] = Gradients.measure(own)
        self.is_paused = True
        try:
            norm = call()
        finally:
            self.is_paused = False
        if reuse_for is not None:
            self._measured[reuse_for] = Gradients(norm)
        self.emit("after_clip", clip)
        return norm

    @staticmethod
    def _covers_only(clip: Clip, clipped: set[int], own: list[Tensor]) -> bool:
        if not clipped.issuperset(map(id, own)):
            return False
        return len(clip.parameters) == len(own) or sum(p.grad is not None for p in clip.parameters) == len(
            own
        )

    def _note_unscale(self, scaler: Any, optimizer: Optimizer) -> None:
        if scaler.is_enabled() and optimizer in self.optimizers and optimizer not in self._unscaled:
            self._unscaled.add(optimizer)
            self._measured.pop(optimizer, None)
            self.emit("before_unscale", optimizer, scaler.get_scale())

    @property
    def _wants_detail(self) -> bool:
        interval = self.detail_interval
        return self.is_inspecting or (interval is not None and self.step % interval < len(self.optimizers))

    # What the optimisers report

    @torch.compiler.disable
    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_paused:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return self._begin_update(optimizer)

        # Lightning runs the forward pass, backward and clipping inside this closure.
        def closure_then_report() -> Any:
            loss = closure()
            self._begin_update(optimizer)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": closure_then_report}
        return (args[0], closure_then_report, *args[2:]), kwargs

    def _begin_update(self, optimizer: Optimizer) -> None:
        self._is_between_updates = False
        parameters = with_gradients(optimizer)
        count = (id(optimizer), len(parameters))
        if count not in self._gradient_counts:  # layers were frozen, unfrozen or replaced
            self._gradient_counts.add(count)
            self.inspect(3)
        gradients = self._measured.pop(optimizer, None)
        if gradients is None:
            scale = getattr(optimizer, "grad_scale", None)  # a fused optimiser unscales as it steps
            gradients = Gradients.measure(parameters, 1.0 if scale is None else float(scale))
        norm, clip = float(gradients.norm), self._clips.pop(optimizer, None)
        is_applied = self._scale is None or math.isfinite(norm)
        self._update = Update(optimizer, parameters, gradients, clip, self._scale, norm, is_applied)
        self.emit("screen_update", self._update)
        self.emit("before_update", self._update)
        if self.is_inspecting:
            self.emit("inspect_update", self._update)

    @torch.compiler.disable
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        update, self._update = self._update, None
        if update is not None:
            self._unscaled.discard(optimizer)
            self.emit("after_update", update)
            losses, self.losses = self.losses, []
            if update.is_applied and update.parameters:
                loss = sum(losses) / len(losses) if losses else None
                self._records.append(Record(self.step, optimizer, loss, update.norm, update.clip))
            if self.is_inspecting or len(self._records) >= _RECORDS_AT_ONCE:
                self.flush()
            self.step += 1
            self.is_inspecting = self.step <= self._inspect_until
            if self.step % _INSPECTION_INTERVAL == 0 or self.step in _EARLY_INSPECTIONS:
                self.inspect()
            self._is_between_updates = True


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def with_gradients(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


def _length(loader: Any) -> int:
    try:
        return len(loader)
    except TypeError:  # a stream
        return 0


def _as_list(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)
