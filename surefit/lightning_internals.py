"""All that rests on private parts of Lightning. Each is looked up when it is used, never at import."""

import inspect
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from surefit.checks.torch_internals import private


@private("Logging by Lightning's own step counter", lambda trainer: trainer.global_step)
def logging_step(trainer: Any) -> int:
    """The step under which `self.log` files a value."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


@private("Logging only after whole updates", False)
def is_accumulating(trainer: Any) -> bool:
    return trainer.fit_loop.epoch_loop._should_accumulate()


@private("Reading the losses that an evaluation logged", {})
def evaluation_losses(trainer: Any) -> dict[str, float]:
    """Those of the evaluation that has just ended. `callback_metrics` also holds older ones."""
    logged = trainer._results.metrics(on_step=False)["callback"] if trainer._results is not None else {}
    return {name: float(value) for name, value in logged.items() if "loss" in name.lower()}


@private("Validating the last weights of a run")
def validate_now_if_ending(trainer: Any) -> None:
    """Lightning validates only when one is due, so the last weights might never compete for best."""
    is_stopping = trainer.should_stop and trainer.fit_loop._can_stop_early
    is_stopping = is_stopping or 0 < trainer.max_steps <= trainer.global_step  # whatever min_epochs says
    if is_stopping or (trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs):
        trainer.check_val_every_n_epoch, trainer.val_check_batch = None, 1
        trainer._val_check_time_interval = None


@private("Counting the batches of an epoch ahead")
def count_batches(trainer: Any) -> None:
    trainer.fit_loop.setup_data()


@private("Ending the workers of a failed run")
def end_workers(trainer: Any) -> None:
    trainer.fit_loop.teardown()


@private("Saving on SIGTERM")
def leave_signals_alone(trainer: Any) -> None:
    """Lightning's own handler exits with status 0, saves nothing, and can hang several processes."""
    vars(trainer._signal_connector)["register_signal_handlers"] = lambda: None
    vars(trainer.fit_loop.epoch_loop)["_broadcast_sigterm_tensor"] = lambda: None  # it waits in every step


@private("Setting up a DDPStrategy of your own")
def set_ddp_defaults(strategy: Any, defaults: dict[str, Any]) -> None:
    strategy._ddp_kwargs = defaults | strategy._ddp_kwargs


@private("Searching for unused parameters where there are some")
def search_for_unused_parameters(strategy: Any, loss: Any) -> None:
    """Wraps the model again, between a forward and its backward pass."""
    from lightning.pytorch.overrides.distributed import prepare_for_backward

    old = strategy.model
    old._remove_autograd_hooks()
    strategy._ddp_kwargs["find_unused_parameters"], strategy.model = True, old.module
    strategy.configure_ddp()
    if old.require_backward_grad_sync:
        prepare_for_backward(strategy.model, loss)


def start_method_of(strategy: Any) -> str:
    return getattr(strategy, "_start_method", "popen")


def has_checkpoint_io(strategy: Any) -> bool:
    return getattr(strategy, "_checkpoint_io", None) is not None


@private("Undoing a toggle_optimizer in doctor")
def forget_toggles(module: Any) -> None:
    module._param_requires_grad_state.clear()


@private("Calling on_before_batch_transfer in doctor", lambda module, batch: batch)
def before_transfer(module: Any, batch: Any) -> Any:
    return module._on_before_batch_transfer(batch)


@private("Exact resuming")
def forget_restart(trainer: Any) -> None:
    """Tells the loops of a resumed run that a fresh epoch begins."""
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    for progress in (fit_loop.epoch_progress.total, fit_loop.epoch_progress.current):
        progress.ready = progress.started = progress.completed = progress.processed
    batches = epoch_loop.batch_progress.total
    batches.ready = batches.started = batches.processed = batches.completed
    fit_loop.restarting = False
    for loop in (fit_loop, epoch_loop, epoch_loop.val_loop):
        loop.on_iteration_done()


@private("Exact resuming")
def begin_epochs_with(trainer: Any, begin: Callable[[Any], tuple[int, bool]] | None) -> None:
    """`begin` returns how many batches to pass over, and whether the loader does so itself. None ends it."""
    loop = trainer.fit_loop.epoch_loop
    start, _ = type(loop).on_run_start, loop.batch_progress.current
    vars(loop).pop("on_run_start", None)
    if begin is None:
        return

    def on_run_start(fetcher: Any) -> None:
        done, has_jumped = begin(trainer)
        start(loop, fetcher)
        if has_jumped:
            if trainer.current_epoch == 0:  # Lightning started this epoch's iterator long ago
                iter(fetcher)
            fetcher.fetched += done
        else:
            for _ in range(done):  # any other loader draws the same again from the same random state
                next(fetcher)
        progress = loop.batch_progress.current
        progress.ready = progress.completed = progress.started = progress.processed = done

    vars(loop)["on_run_start"] = on_run_start


class LeanModule:
    """Spares a LightningModule some of Lightning's work in each step: a twentieth of a small net's time."""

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
