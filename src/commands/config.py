"""Reads configs and flags, through LightningCLI."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, Namespace
from lightning import Callback, LightningDataModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from src.callbacks import default_callbacks
from src.checks.findings import log
from src.commands.flags import describe_error, show_flags
from src.commands.trainer import make_trainer
from src.commands.transfer import EarlierRun, fill_unset, settings_of_net
from src.errors import InputError, require
from src.launcher import template_root
from src.runs.building import SIZES, fill_sizes
from src.runs.checkpoints import Checkpoints
from src.runs.resuming import flatten


class Experiment(LightningCLI):
    """A parsed config, with its data and its model built. `build_trainer` makes the Trainer.

    A subclass's docstring is its command's description, and `add_command_arguments` adds its flags.
    """

    command = "fit"
    datamodule: LightningDataModule

    def __init__(self, args: list[str]) -> None:
        self._args = list(map(_or_shipped, ["", *args], args))
        super().__init__(
            run=False,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            seed_everything_default=0,
            trainer_defaults={"devices": 1},  # Lightning would take every GPU, and multiply the batch size
            parser_kwargs={
                "prog": f"python -m src.train {self.command}",
                "exit_on_error": False,
                "allow_abbrev": False,
            },
        )

    @property
    def name(self) -> str:
        """That of the first config file."""
        return next((path.stem for path in _config_paths(self._args)), "run")

    def add_command_arguments(self, parser: LightningArgumentParser) -> None:
        """For the flags of one command alone."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        self.add_command_arguments(parser)
        parser.add_argument(
            "--init_from",
            type=str | None,
            help="An earlier run or checkpoint. Its net is used, under a new head.",
        )
        parser.add_function_arguments(default_callbacks, "guards")
        parser.add_argument("--guards.enabled", type=bool, default=True, help="Run the guards at all.")
        parser.add_class_arguments(
            Checkpoints, "checkpoints", skip={"folder", "blueprint", "stop_requests"}, instantiate=False
        )
        for size in SIZES:
            for target in ("model", "model.init_args.net"):
                parser.link_arguments(f"data.{size}", f"{target}.init_args.{size}", apply_on="instantiate")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        flags = [arg for arg in self._args if arg not in ("-h", "--help")]
        wants_help = flags != self._args
        require(wants_help or flags, f"Give a config: {parser.prog} --config configs/digits.yaml")
        if flags and not flags[0].startswith("-"):
            raise InputError(f"A config comes after its flag: {parser.prog} --config {flags[0]}")
        flags = _configs_first(flags)
        for path in _config_paths(flags):
            check_config_file(path)
        try:
            self.config = parser.parse_args(flags) if flags else Namespace()
        except ArgumentError as error:
            raise InputError(describe_error(error, self, flags)) from error
        if wants_help:
            show_flags(self)
            raise SystemExit(0)
        require(self.config.get("data"), "The config has no `data` section. See configs/digits.yaml.")
        seed = self.config.seed_everything
        require(0 <= seed < 2**32, f"seed_everything must be from 0 to {2**32 - 1}, not {seed}.")

    def instantiate_classes(self) -> None:
        self.before_building()
        self.guards()  # a misspelt code should not wait for the data to load
        for size in SIZES:
            if any(re.match(rf"--model\.[\w.]*\b{size}\b", flag) for flag in self._args):
                log.warning("%s comes from the data, so its flag has no effect.", size)
        earlier = EarlierRun(self.config.init_from) if self.config.init_from else None
        if earlier is not None:
            change = {"model": {"init_args": {"net": earlier.net_spec()}}}
            del self.config.model.init_args["net"]
            self.config = self.parser.parse_object(change, self.config)
        fill_unset(
            self.config.data, earlier.data_settings() if earlier else settings_of_net(self.config.model)
        )
        with _as_input_error():
            self.config_init = self.parser.instantiate(self.config)
        self.datamodule, self.model = self.config_init.data, self.config_init.model
        if earlier is not None:
            earlier.load_into(self.model)

    def before_building(self) -> None:
        """Called when the config is known, before any data is read."""

    def guards(self) -> list[Callback]:
        options = {key: value for key, value in vars(self.config.guards).items() if key != "enabled"}
        try:
            return default_callbacks(**options) if self.config.guards.enabled else []
        except ValueError as error:
            raise InputError(str(error)) from error

    def build_trainer(self, **overrides: Any) -> Trainer:
        return make_trainer(dict(vars(self.config_init.trainer)) | overrides, self.model)

    def as_dict(self) -> dict[str, Any]:
        """The whole config in plain values, without the sizes that come from the data."""
        return yaml.safe_load(self.parser.dump(self.config, skip_unset=False))

    def changes(self) -> dict[str, Any]:
        """The flags, such as model.recipe.lr, whose values are not those that the signatures give."""
        return dict(flatten(yaml.safe_load(self.parser.dump(self.config, skip_default=True))))

    def is_default(self, key: str) -> bool:
        return key not in self.changes()

    @property
    def rate_key(self) -> str | None:
        """The flag of the learning rate, if the model has one of a usual name."""
        known = self.config.model.get("init_args") or {}
        return next((f"model.{name}" for name in ("recipe.lr", "lr", "learning_rate") if name in known), None)

    def blueprint(self) -> dict[str, Any]:
        """What a checkpoint needs to rebuild the model and the data."""
        config = self.as_dict()
        model = fill_sizes(config["model"], self.datamodule)
        return {
            "model": model,
            "data": config["data"],
            "guards": config["guards"],
            "input_shape": getattr(self.datamodule, "input_shape", None),
        }


@contextmanager
def _as_input_error() -> Iterator[None]:
    """jsonargparse wraps what a constructor raises. The first cause is the one to show."""
    try:
        yield
    except (ValueError, TypeError, ImportError, ArgumentError) as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, InputError | ImportError):
            cause = cause.__cause__
        if cause is not None:
            raise InputError(str(cause)) from error
        refused = (size for size in SIZES if f'key "{size}"' in str(error))
        missing = (size for size in ("num_classes", "input_shape") if f"{size}=None" in str(error))
        if size := next(chain(refused, missing if "'NoneType'" in str(error) else ()), None):
            raise InputError(
                f"The model needs {size}, which the data does not give. A source of classes passes "
                "classes=[…] to Splits, and src.data.Datasets takes --data.classes [a,b,c]."
            ) from error
        raise


def _or_shipped(previous: str, argument: str) -> str:
    """A config that is not at its path is looked for among the shipped ones, also by its bare name."""
    flag, _, given = argument.partition("=") if argument.startswith("--config=") else (previous, "", argument)
    if flag not in ("--config", "-c") or given.lstrip().startswith("{") or os.path.exists(given):  # noqa: PTH110
        return argument
    shipped = template_root() / "configs" / f"{given.removeprefix('configs/').removesuffix('.yaml')}.yaml"
    return argument.removesuffix(given) + str(shipped) if os.path.isfile(shipped) else argument  # noqa: PTH113


def _configs_first(flags: list[str]) -> list[str]:
    """So that a flag always overrides the files. The parser would let a later file undo it in silence."""
    names = ("--config", "-c")
    is_config = [
        flag.partition("=")[0] in names or before in names
        for before, flag in zip(["", *flags], flags, strict=False)
    ]
    return [flag for _, flag in sorted(zip(is_config, flags, strict=True), key=lambda pair: not pair[0])]


def _config_paths(flags: list[str]) -> Iterator[Path]:
    for flag, value in zip(flags, [*flags[1:], ""], strict=False):
        if match := re.fullmatch(r"(?:--config|-c)(?:=(.*))?", flag):
            given = match[1] or value
            if not given.lstrip().startswith("{"):  # a config can also be given inline
                yield Path(given).expanduser()


def check_config_file(path: Path) -> None:
    """The parser's own messages for these name neither the file nor the line."""
    try:
        content = yaml.safe_load(path.read_text(encoding="utf-8"))
    except OSError as error:
        shipped = ", ".join(sorted(each.stem for each in template_root().glob("configs/*.yaml"))) or "none"
        raise InputError(
            f"Cannot read the config {path}: {error.strerror}. Configs in configs/: {shipped}."
        ) from error
    except UnicodeDecodeError as error:
        raise InputError(f"The config {path} is not UTF-8 text. Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}.") from error
    except yaml.YAMLError as error:
        raise InputError(f"The config {path} is not YAML text. Save it as UTF-8.") from error
    require(isinstance(content, dict), f"The config {path} is empty, or is not a mapping of keys to values.")
