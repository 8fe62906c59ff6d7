import signal
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities.exceptions import SIGTERMException

from src.callbacks.progress import RunProgress, console
from src.commands.config import Experiment
from src.commands.console import show_metrics, show_model, show_setup
from src.commands.evaluation import evaluate, split_sizes
from src.commands.trainer import as_list
from src.errors import InputError, require
from src.runs.checkpoints import Checkpoints, read_checkpoint
from src.runs.folder import RunFolder
from src.runs.metrics_file import MetricsFile
from src.runs.summary import Summary


class Fit(Experiment):
    """Trains, then tests the best checkpoint."""

    def add_command_arguments(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--run_dir", type=str | None, help="The run's folder. Unless set, a new one under runs/."
        )

    def before_building(self) -> None:
        trainer = self.config.trainer
        require(
            trainer.max_epochs is not None or trainer.max_steps != -1 or trainer.max_time is not None,
            "Say how long to train: set --trainer.max_epochs or --trainer.max_steps.",
        )
        if self.config.run_dir is not None:
            RunFolder(Path(self.config.run_dir)).check_is_free()

    def callbacks(self) -> list[Callback]:
        """The config's own callbacks, and each guard that they do not already include."""
        own = as_list(self.config_init.trainer.callbacks)
        guards = [guard for guard in self.guards() if not any(isinstance(each, type(guard)) for each in own)]
        wants_bar = self.config.trainer.enable_progress_bar is not False
        has_bar = any(isinstance(each, ProgressBar) for each in own)
        return [*guards, *own, *([RunProgress()] if wants_bar and not has_bar else [])]


def main(args: list[str]) -> int:
    fit = Fit(args)
    folder = RunFolder(Path(fit.config.run_dir)) if fit.config.run_dir else RunFolder.new(fit.name)
    try:
        return _run(fit, folder)
    finally:
        if not fit.config.run_dir and not any(folder.path.iterdir()):  # the config was refused
            folder.path.rmdir()


def _run(fit: Fit, folder: RunFolder) -> int:
    checkpoints = Checkpoints(folder, fit.blueprint(), **vars(fit.config.checkpoints))
    summary = Summary(folder)
    trainer = fit.build_trainer(
        callbacks=[*fit.callbacks(), summary, checkpoints],
        logger=[
            MetricsFile(folder.metrics),
            TensorBoardLogger(folder.path, name="tensorboard", version="", default_hp_metric=False),
            *as_list(fit.config_init.trainer.logger),
        ],
        default_root_dir=folder.path,
        enable_checkpointing=True,
        enable_model_summary=False,
    )
    summary.details = _details(fit, trainer)
    if trainer.is_global_zero:
        folder.create(_resolved_config(fit, trainer))
        show_setup(trainer, summary.details["splits"], summary.details["data_notes"])
        if fit.config.trainer.enable_model_summary is not False:
            show_model(fit.model)

    try:
        trainer.fit(fit.model, datamodule=fit.datamodule)
        summary.metrics = dict(checkpoints.best_metrics)
        # Not through ckpt_path, which would also turn the callbacks back to that moment.
        fit.model.load_state_dict(read_checkpoint(folder.best)["state_dict"])
        summary.metrics |= evaluate("test", trainer, fit.model, fit.datamodule)
    except BaseException as error:
        stopped_by = _signal_behind(error)
        summary.write(trainer, "interrupted" if stopped_by else "failed", None if stopped_by else error)
        if stopped_by:
            console.print(f"Interrupted after {trainer.global_step:,} updates.")
        if not isinstance(error, InputError):
            console.print(f"Run folder: {folder.path}")
        if stopped_by is None:
            raise
        return 128 + stopped_by

    summary.write(trainer, "finished")
    if trainer.is_global_zero:
        show_metrics(summary.metrics)
        console.print(f"Run folder: {folder.path}")
    return 0


def _details(fit: Fit, trainer: Trainer) -> dict[str, Any]:
    recipe = getattr(fit.model, "recipe", None)
    return {
        "splits": split_sizes(fit.datamodule),
        "data_notes": getattr(fit.datamodule, "notes", []),
        "device": trainer.strategy.root_device.type,
        "precision": trainer.precision,
        "recipe": asdict(recipe) if recipe is not None and hasattr(recipe, "resolved") else None,
    }


def _resolved_config(fit: Fit, trainer: Trainer) -> dict[str, Any]:
    """Repeats the run, in a folder of its own."""
    config = fit.as_dict()
    del config["run_dir"]
    if not any(isinstance(plugin, Precision) for plugin in as_list(fit.config_init.trainer.plugins)):
        config["trainer"]["precision"] = trainer.precision
    return config


def _signal_behind(error: BaseException) -> int | None:
    if isinstance(error, SIGTERMException):
        return signal.SIGTERM
    # Lightning turns Ctrl-C into sys.exit(1).
    return signal.SIGINT if KeyboardInterrupt in (type(error), type(error.__context__)) else None
