"""Gradients must be cleared once between two updates, and before the backward pass."""

import math
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.optim import Optimizer

from .. import graph
from ..events import Backward, Clip, Rule, Update
from ..findings import Report
from ..observer import Observer, with_gradients
from ..tensors import fingerprint, gradient_norms, is_unchanged, is_zero

_WASTED_WITHOUT_UPDATE = 50  # more micro-batches than nearly any accumulation has
_PATIENCE = 4  # clean updates after which an erasure counts as a one-off


def _versions(parameters: list[Tensor]) -> dict[int, int]:
    """A tensor's version rises with every write in place, and costs nothing to read."""
    return {id(p): p.grad._version for p in parameters if p.grad is not None}


class StaleGradients(Rule):
    """An update must not use gradients that the same optimiser has used before."""

    def __init__(self, run: Observer, report: Report) -> None:
        super().__init__(run, report)
        self._used: dict[Optimizer, list[Tensor]] = {}  # by the last update, and not seen cleared since
        self._versions: dict[int, int] = {}
        self._added_to: set[Optimizer] = set()

    def before_backward(self, backward: Backward) -> None:
        for optimizer, used in self._used.items():
            if used:
                self._used[optimizer] = [p for p in used if p.grad is not None and not self._is_cleared(p)]
                self._added_to.add(optimizer)

    def _is_cleared(self, parameter: Tensor) -> bool:
        assert parameter.grad is not None
        is_rewritten = parameter.grad._version != self._versions.get(id(parameter))
        return (is_rewritten and not self.run.is_inspecting) or is_zero(parameter.grad)

    def after_backward(self, backward: Backward) -> None:
        self._note_versions()

    def after_clip(self, clip: Clip) -> None:
        self._note_versions()

    def _note_versions(self) -> None:
        for used in self._used.values():
            if used:
                self._versions |= _versions(used)

    def before_update(self, update: Update) -> None:
        used = self._used.pop(update.optimizer, [])
        if not used or update.optimizer not in self._added_to or not self.report.wants("stale-gradients"):
            return
        if stale := [p for p in used if p.grad is not None and not is_zero(p.grad)]:
            where, names = self.run.subject(stale)
            self.flag(
                "stale-gradients",
                f"The gradients of {names} were not cleared after the last update, so this one adds to them.",
                "call optimizer.zero_grad() once for every update, on every path through the loop.",
                where,
            )

    def after_update(self, update: Update) -> None:
        self._used[update.optimizer] = update.parameters
        self._added_to.discard(update.optimizer)
        self._versions |= _versions(update.parameters)


@dataclass
class _Unused:
    """Gradients that a backward pass has left for an optimiser, and that no update has used yet.

    Attributes:
        weights: A sample of the weights. Taken only in an inspection, and only if the gradients are ones
            that nobody would throw away on purpose.
    """

    parameters: list[Tensor]
    versions: dict[int, int]
    step: int
    weights: list[Tensor] | None = field(default=None, repr=False)


class ErasedGradients(Rule):
    """The gradients of a backward pass must reach some update.

    Some are dropped on purpose: non-finite ones, those taken for an adversarial input or a perturbation
    of the weights, and those that a generator's loss leaves in the discriminator. So only an erasure that
    was inspected, and that happens again, is reported.
    """

    def __init__(self, run: Observer, report: Report) -> None:
        super().__init__(run, report)
        self._unused: dict[Optimizer, _Unused] = {}
        self._versions_before: dict[Optimizer, dict[int, int]] = {}
        self._wasted: dict[Optimizer, int] = {}  # backward passes since the optimiser's last update
        self._last_offence: dict[Optimizer, int] = {}

    def before_backward(self, backward: Backward) -> None:
        erased = {optimizer: unused for optimizer, unused in self._unused.items() if self._is_erased(unused)}
        for optimizer in erased:
            del self._unused[optimizer]
        for optimizer, unused in erased.items():
            served_another = self._unused or unused.step != self.run.step
            if not served_another and self._is_accident(unused):
                self._wasted[optimizer] = self._wasted.get(optimizer, 0) + 1
                if self._wasted[optimizer] == _WASTED_WITHOUT_UPDATE:
                    self.flag(
                        "weights-not-updating",
                        f"The gradients of {_WASTED_WITHOUT_UPDATE} backward passes in a row were cleared "
                        "without an update.",
                        "call optimizer.step() after backward and before zero_grad().",
                    )
        self._versions_before = {each: _versions(with_gradients(each)) for each in self.run.optimizers}

    def after_backward(self, backward: Backward) -> None:
        for optimizer, before in self._versions_before.items():
            parameters = with_gradients(optimizer)
            versions = _versions(parameters)
            if versions != before:
                unused = self._unused[optimizer] = _Unused(parameters, versions, self.run.step)
                if self.run.is_inspecting and _is_worth_keeping(backward, parameters):
                    unused.weights = fingerprint(parameters)

    def after_clip(self, clip: Clip) -> None:
        for unused in self._unused.values():
            unused.versions = _versions(unused.parameters)

    def before_update(self, update: Update) -> None:
        optimizer = update.optimizer
        unused, wasted = self._unused.pop(optimizer, None), self._wasted.pop(optimizer, 0)
        if unused is None or not update.is_applied:
            return
        nothing_left = self._is_erased(unused, at_update=update) and self._is_accident(unused)
        if not (nothing_left or wasted):
            return
        previous, self._last_offence[optimizer] = self._last_offence.get(optimizer), self.run.step
        self.run.inspect(_PATIENCE + 1)
        if previous is None or self.run.step - previous > _PATIENCE * len(self.run.optimizers):
            return
        where, names = self.run.subject(unused.parameters)
        if nothing_left:
            message = (
                f"The gradients of {names} are cleared between backward and the update, which gets none."
            )
            fix = "call optimizer.zero_grad() before backward, or after optimizer.step()."
        else:
            message = (
                f"The gradients of {names} are cleared between the backward passes of one update: "
                f"{wasted} of them had no effect."
            )
            fix = "when accumulating, call optimizer.zero_grad() once an update, not once a batch."
        self.flag("gradients-erased", message, fix, where)

    def _is_erased(self, unused: _Unused, at_update: Update | None = None) -> bool:
        gradients = [p.grad for p in unused.parameters if p.grad is not None]
        if not gradients:
            return True
        if unused.weights is not None:
            return all(map(is_zero, gradients))
        if at_update is not None:
            return at_update.norm == 0
        return _versions(unused.parameters) != unused.versions and all(map(is_zero, gradients))

    def _is_accident(self, unused: _Unused) -> bool:
        if unused.weights is None:
            self.run.inspect(_PATIENCE + 1)
            return False
        return is_unchanged(unused.parameters, unused.weights)


def _is_worth_keeping(backward: Backward, parameters: list[Tensor]) -> bool:
    is_for_inputs = any(not isinstance(leaf, nn.Parameter) for leaf in graph.leaves(backward.nodes))
    return not is_for_inputs and 0 < sum(gradient_norms(parameters).values()) < math.inf
