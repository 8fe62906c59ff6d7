"""What `validate` and `test` share, with each other and with the end of `fit`."""

import json
from collections.abc import Sized
from pathlib import Path
from typing import Literal

from lightning import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from src.callbacks import default_callbacks
from src.checks.findings import log
from src.commands.console import show_metrics
from src.commands.saved_run import SavedRunParser
from src.commands.trainer import device_type_for, make_trainer
from src.data import DataModule
from src.data.fingerprint import fingerprint_of
from src.errors import require
from src.runs.folder import write_output

_Stage = Literal["validate", "test"]
_HOOKS = {"validate": ("validation_step", "val_dataloader"), "test": ("test_step", "test_dataloader")}


def evaluate_run(stage: _Stage, args: list[str]) -> int:
    parser = SavedRunParser(stage, f"Runs Trainer.{stage} on the best checkpoint of a run.")
    parser.add_argument("--output", type=str | None, help="Also write the metrics to this file, as JSON.")
    parser.add_trainer_arguments()
    options, saved = parser.parse_run(args)
    model, data = saved.model(), saved.data(**options.data)
    guards = saved.blueprint["guards"]
    trainer = make_trainer(
        {
            **vars(options.trainer),
            "precision": options.trainer.precision
            or saved.precision_on(device_type_for(options.trainer.accelerator)),
            "callbacks": default_callbacks(guards["ignore"], guards["severity"]) if guards["enabled"] else [],
            "logger": False,
            "default_root_dir": saved.path.parent,
            "enable_checkpointing": False,
            "enable_progress_bar": False,
        }
    )
    metrics = evaluate(stage, trainer, model, data)
    require(metrics, f"This run has no data to {stage} on, or its task logs nothing there.")
    if trainer.is_global_zero:
        if isinstance(data, DataModule) and fingerprint_of(data.splits) != saved.blueprint["fingerprint"]:
            log.warning(
                "The data is not the run's own. It was split afresh, so it may hold training samples."
            )
        show_metrics(metrics)
        if options.output is not None:
            write_output(Path(options.output), json.dumps(metrics, indent=2).encode() + b"\n")
    return 0


def evaluate(
    stage: _Stage, trainer: Trainer, model: LightningModule, data: LightningDataModule
) -> dict[str, float]:
    """The metrics of one split, or none if the model or the data has no such split."""
    step, loader = _HOOKS[stage]
    if not (is_overridden(step, model) and is_overridden(loader, data)):
        return {}
    if isinstance(data, DataModule) and getattr(data.splits, loader.removesuffix("_dataloader")) is None:
        return {}
    results = getattr(trainer, stage)(model, datamodule=data, verbose=False)
    return {name: value for result in results for name, value in result.items()}


def split_sizes(data: LightningDataModule) -> dict[str, int]:
    if not isinstance(data, DataModule):
        return {}
    splits: dict[str, object] = {"train": data.splits.train, "val": data.splits.val, "test": data.splits.test}
    return {name: len(split) for name, split in splits.items() if isinstance(split, Sized)}
