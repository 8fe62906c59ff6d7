"""Goes back to a good state after a blow-up, and carries on."""

import math
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from surefit.callbacks.base import LightningModule, Trainer
from surefit.callbacks.good_states import GoodStates, State
from surefit.callbacks.guard import Guard, Watcher
from surefit.callbacks.logging import is_due
from surefit.callbacks.nan import NaNGuard
from surefit.callbacks.position import Position, can_go_on
from surefit.checks import Rule, TrainingFault
from surefit.checks.events import Update
from surefit.checks.findings import log
from surefit.checks.health import BlowUp, Health
from surefit.checks.observer import Observer
from surefit.checks.rules.non_finite import CODES
from surefit.checks.rules.vitals import Vitals
from surefit.errors import require
from surefit.lightning_internals import retry_fit_with

_CURABLE = (*CODES, "diverging", "loss-spike", "loss-at-chance")
_LONGEST_STRETCH, _LONGEST_FINITE_STRETCH = 1000, 100  # updates
_STATISTICS = "non-finite-statistics"
KEY = "good_states"  # in a checkpoint


@dataclass
class Recovered:
    """One recovery.

    Attributes:
        code: That of the finding which the blow-up would have been.
        step: The update with which it began.
        batch: The number of that update's batch in its epoch, if it is known.
        cause: The data, or the learning rate.
        back_to: The updates that the run kept.
        extra_updates: Those that were thrown away.
        skipped: The updates from `step` on that were left out.
        divisor: What the learning rate is divided by from here on, in all.
    """

    code: str
    step: int
    batch: int | None
    cause: str
    back_to: int
    extra_updates: int
    skipped: int
    divisor: int
    flag: str = ""

    def __str__(self) -> str:
        cure = "The batches that do the damage are left out"
        cure = cure if self.cause == "data" else f"The learning rate is now divided by {self.divisor:,}"
        place = f"update {self.back_to:,}" if self.back_to else "the start"
        more = ", or more if the next batches are bad too" * (self.code == "non-finite-data")
        heading = f"recovery  {self.code}  step {self.step}"
        return f"{heading}\n  Going back to {place}. {cure}.\n  To avoid it: {self.flag}{more}"


class _BlownUp(Exception):
    """Leaves the training loop."""


class Recovery(Guard):
    """After a non-finite value, a spike, a divergence or a collapse, goes back and carries on.

    The first time it leaves out the batches that did the damage. After that it also divides the learning
    rate by 10, unless the data is non-finite, or is the same as before.

    Args:
        tries: How many recoveries a run may have.
        interval: The updates between two copies of the state.
    """

    goes_first = True  # it must have seen the updates that led up to a fault

    def __init__(self, tries: int = 3, interval: int = 100) -> None:
        super().__init__()
        require(tries >= 0, f"recover must be 0 or more, not {tries}.")
        require(interval > 0, f"interval must be 1 or more, not {interval}.")
        self.tries, self.interval = tries, interval
        self.states = GoodStates()
        self._done: list[Recovered] = []
        self._health = Health()
        self._vitals: Any = None  # while training
        self._last_step = 0
        self._is_copying = self._has_given_up = False
        self._scaler_state: dict[str, Any] | None = None

    @property
    def recoveries(self) -> list[dict[str, Any]]:
        return [asdict(each) for each in self._done]

    @property
    def skipped(self) -> int:
        """How many updates have been left out."""
        return len({each.step + offset for each in self._done for offset in range(each.skipped)})

    @property
    def _divisor(self) -> int:
        return self._done[-1].divisor if self._done else 1

    @property
    def _can_try(self) -> bool:
        return len(self._done) < self.tries and not self._has_given_up

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(each, NaNGuard) for each in callbacks):
            callbacks.insert(callbacks.index(self) + 1, NaNGuard())
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            if not any(isinstance(each, Position) for each in callbacks):
                callbacks.append(Position(is_active=False))
            self._position = next(each for each in callbacks if isinstance(each, Position))
            self._position.at_batch_start = self._at_batch_start
            self.states, self._done, self._health = GoodStates(), [], Health()
            self._has_given_up = False
            retry_fit_with(trainer, lambda error: self._recover(trainer, error))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._vitals, self.states = None, GoodStates()
        retry_fit_with(trainer, None)

    on_exception = teardown

    def make_rules(self, run: Observer, trainer: Trainer) -> list[Rule]:
        if not run.optimizers:
            return []
        self._vitals, self._trainer = Vitals(run, self.report), trainer
        self._health.has_one_loss, self._vitals.health = len(run.optimizers) == 1, self._health
        self._last_step, run.can_recover = -1, True
        self._parameters, self._trained = list(run.model.parameters()), 0
        if run.step > 1 and not self.states.held and not self._done:
            self._say(
                f"Recovery can go back to update {run.step - 1:,} at most, and takes those weights for good. "
                "If they are damaged, start a new run."
            )
        return [self._vitals]

    # Watching

    def is_in_doubt(self) -> bool:
        """Whether the present weights may be damaged, and must not be saved. Every process must ask."""
        if self._vitals is None or not self._can_try:
            return False
        return (
            self.has_blown_up()
            or self._health.is_in_doubt
            or any(each.code != "non-finite-data" for each in self._under_way())
        )

    def has_blown_up(self) -> bool:
        """Less cautious: one odd update must not cost a healthy run its best checkpoint."""
        if self._vitals is None or not self._can_try:
            return False
        return self._read().is_blowing_up or not self._vitals.are_statistics_sound()

    def _read(self) -> Health:
        self._vitals.run.flush()
        return self._vitals.read()

    def _judge(self) -> None:
        if not self._can_try:
            return
        are_statistics_sound, health = self._vitals.ask_statistics(), self._read()  # in one transfer
        if are_statistics_sound():
            health.sound_until = self._vitals.run.reported_step
        else:  # the replay will show which update it was
            health.verdict = health.verdict or BlowUp(_STATISTICS, health.sound_until + 1)
        if health.verdict and self._state_for(health.verdict, "data"):
            raise _BlownUp
        if health.verdict:
            self._say(
                f"The run blew up at update {health.verdict.first}, and there is no state from before that."
            )
            self._has_given_up = True

    def _say(self, news: object) -> None:
        if self._trainer.is_global_zero:
            log.warning("%s", news)

    def _at_batch_start(self, trainer: Trainer, batch_idx: int) -> None:
        step, before = trainer.global_step, self._last_step
        if step == before:  # gradients are being accumulated
            return
        self._last_step, held = step, self.states.usable(trainer)
        if not held or (step % self.interval < len(trainer.optimizers) and held[-1]["step"] < step):
            self._judge()
            if self._can_try and not (held and self.is_in_doubt()):
                self._keep_state(trainer)
        trained = sum(p.requires_grad for p in self._parameters)
        if trained != self._trained:
            self._trained = trained
            self.states.keep_unfrozen(trainer)
        is_screened = bool(self._done and self._under_way())
        self._vitals.run.screen = self._screen if is_screened else None
        self._scaler_state = trainer.precision_plugin.state_dict() if is_screened else None

    def _keep_state(self, trainer: Trainer) -> None:
        was_active, self._position.is_active, self._is_copying = self._position.is_active, True, True
        try:
            self.states.keep(trainer, self._divisor)
        finally:
            self._position.is_active, self._is_copying = was_active, False

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._scaler_state and self._under_way(has_begun=True):  # bad data says nothing about the scale
            trainer.precision_plugin.load_state_dict(self._scaler_state)
        if (self._health.verdict and self._vitals.run.screen) or is_due(trainer):
            self._judge()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._can_try:
            self._read().conclude()
            for each in self._under_way(has_begun=True):
                self._doubt_the_data(each)
            self._judge()

    # Leaving updates out

    def _under_way(self, has_begun: bool = False) -> list[Recovered]:
        """The recoveries whose stretch of bad data may go on with the next update."""
        run = self._vitals.run
        return [
            each
            for each in self._done
            if each.step + has_begun < run.step + len(run.optimizers)
            and (run.step < each.step + each.skipped + len(run.optimizers) or self._is_searching(each))
            and (each.skipped or not has_begun)
        ]

    def _is_searching(self, each: Recovered) -> bool:
        """For the update that ruined the statistics. It is among those that were thrown away."""
        return (
            each.code == _STATISTICS
            and not each.skipped
            and self._vitals.run.step <= each.back_to + each.extra_updates
        )

    def _screen(self, update: Update) -> bool:
        """Whether to leave it out. On good weights, the batches that did the damage stand out."""
        run, health, loss = self._vitals.run, self._read(), self._vitals.loss_of(update)
        is_finite = math.isfinite(loss + (0 if update.scale else update.norm))
        stretches = [each for each in self._under_way() if each.step <= run.step]
        if is_finite and self._vitals.are_statistics_sound():
            stands_out = health.stands_out(loss, update.norm if math.isfinite(update.norm) else 0.0)
            stretches = [
                each for each in stretches if each.code not in ("non-finite-data", _STATISTICS) and stands_out
            ]
        if not stretches or (length := run.step - stretches[0].step + 1) > self._longest_stretch():
            return False
        for each in stretches:
            each.step = run.step if self._is_searching(each) else each.step
            each.skipped = max(each.skipped, run.step - each.step + 1)
            each.flag = self._flag_for(each)
        if length == _LONGEST_FINITE_STRETCH:
            self._doubt_the_data(stretches[-1])
        return True

    def _longest_stretch(self) -> float:
        """Bad data that never ends is no accident, and stops the run."""
        plan = self._vitals.run.plan
        return min(_LONGEST_STRETCH, (plan.updates or math.inf) / 2)

    def _doubt_the_data(self, stretch: Recovered) -> None:
        """If every batch stands out, the weights were damaged before. Unless a lower rate changed nothing."""
        is_tried = sum(each.step == stretch.step for each in self._done) > 1
        if stretch.code != "non-finite-data" and not is_tried:
            self._health.verdict = self._health.verdict or BlowUp(stretch.code, stretch.step)

    # Going back

    def _recover(self, trainer: Trainer, error: Exception) -> bool:
        blow_up = self._blow_up_in(error)
        if blow_up is None:
            return False
        per_epoch = self._vitals.run.plan.updates_per_epoch
        batch = (blow_up.first - 1) // len(trainer.optimizers) % per_epoch if per_epoch else None
        finite = [each for each in self._done if each.code != "non-finite-data"]
        is_same_data = any(
            each.batch == batch and each.step != blow_up.first and each.skipped for each in finite
        )
        is_data = blow_up.code == "non-finite-data" or not finite or (batch is not None and is_same_data)
        cause = "data" if is_data else "rate"
        is_endless = any(
            each.code == blow_up.code == "non-finite-data" for each in self._under_way_at(blow_up.first)
        )
        state = self._state_for(blow_up, cause)
        if state is None or is_endless or not self._can_try:
            self._say(
                "Recovery gives up: " + ("the bad data does not end." if is_endless else "no try is left.")
            )
            return False

        done = max(trainer.global_step, self._vitals.run.step - 1)
        divisor = self._divisor * (1 if is_data else 10)
        recovered = Recovered(
            blow_up.code, blow_up.first, batch, cause, state["step"], done - state["step"], 0, divisor
        )
        for each in self._done:  # the replay shows again what must be left out
            each.skipped = min(each.skipped, max(0, state["step"] + 1 - each.step))
        self._done.append(recovered)
        recovered.flag = self._flag_for(recovered)
        self._say(recovered)
        self._go_back(trainer, state)
        return True

    def _under_way_at(self, step: int) -> list[Recovered]:
        return [each for each in self._done if each.step <= step <= each.step + each.skipped]

    def _blow_up_in(self, error: Exception) -> BlowUp | None:
        if isinstance(error, _BlownUp):
            return self._health.verdict
        if not (isinstance(error, TrainingFault) and error.finding.code in _CURABLE and self._vitals):
            return None
        code, step = error.finding.code, error.finding.step or self._vitals.run.reported_step
        if code == "non-finite-data" and self._vitals.is_evaluating:
            return None
        with suppress(TrainingFault):
            self._vitals.run.flush()
        health = self._vitals.read(before=step)
        return health.verdict or (
            BlowUp(code, step) if code == "non-finite-data" else health.blow_up(code, step)
        )

    def _state_for(self, blow_up: Any, cause: str) -> State | None:
        """A rate that is too high does harm before that shows. So go further, and further if that failed."""
        states = self.states.before(self._trainer, blow_up.first)
        if cause == "rate" and blow_up.first > 3 * self.interval:
            tried = [each.back_to for each in self._done if each.cause == "rate"]
            states = [each for each in states[1:] if each["step"] not in tried] or states
        return None if not states else states[0 if cause == "rate" else -1]

    def _go_back(self, trainer: Trainer, state: State) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        for callback in callbacks:
            if isinstance(callback, Watcher):
                callback.teardown(trainer, trainer.lightning_module)
            elif isinstance(callback, Guard):
                callback.report.start_afresh()
        # Neither time nor the files that a ModelCheckpoint has written go back.
        fixed = (
            each for each in callbacks if hasattr(each, "time_elapsed") or hasattr(each, "best_k_models")
        )
        unchanged = {each.state_key: each.state_dict() for each in fixed}
        was_active, self._position.is_active, self._vitals = self._position.is_active, True, None
        self.states.restore(trainer, state, self._divisor, unchanged)
        self._position.is_active = was_active

    def _flag_for(self, recovered: Recovered) -> str:
        if recovered.code == "non-finite-data":
            skips = sum(getattr(each, "skipped", 0) for each in self._trainer.callbacks)  # type: ignore[attr-defined]
            return f"--guards.max_skips {skips + (not recovered.skipped)}"
        recipe = getattr(self._trainer.lightning_module, "recipe", None)
        if not getattr(recipe, "lr", None):
            return f"a learning rate {max(10, recovered.divisor):,} times lower"
        if recovered.cause == "data" and not (recipe.clip_norm or self._trainer.gradient_clip_val):  # type: ignore[union-attr]
            return "--model.recipe.clip_norm 1"
        return f"--model.recipe.lr {recipe.lr / max(10, recovered.divisor):g}"  # type: ignore[union-attr]

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        health = {"health": (self._read() if self._vitals else self._health).as_dict()}
        return (
            health if self._is_copying else health | {"recoveries": self.recoveries, "skipped": self.skipped}
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._health = Health.from_dict(state_dict["health"])
        if "recoveries" in state_dict:
            self._done = [Recovered(**each) for each in state_dict["recoveries"]]

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if KEY in checkpoint:
            self.states.held = [
                each for each in checkpoint[KEY] if can_go_on(each["checkpoint"], trainer.world_size)
            ]
