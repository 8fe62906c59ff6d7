"""Lists the flags that a config offers, and explains one that is wrong."""

import argparse
import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from jsonargparse import ArgumentError, ArgumentParser, Namespace

from src.recipe import Recipe
from src.runs.building import SIZES, import_class

if TYPE_CHECKING:
    from src.commands.config import Experiment

_COMMON_TRAINER_FLAGS = (
    *("max_epochs", "max_steps", "max_time", "accumulate_grad_batches", "val_check_interval"),
    *("accelerator", "devices", "num_nodes", "precision", "log_every_n_steps", "callbacks", "logger"),
)
_HIDDEN = ("help", "print_config", "print_shtab", "model", "data")


def show_flags(experiment: "Experiment") -> None:
    """LightningCLI's own help stops at the class paths. This goes on into the classes that were chosen."""
    print(f"usage: {experiment.parser.prog} --config FILE [FLAGS]\n\n{inspect.getdoc(experiment)}\n")
    for flag, value, purpose in _flags(experiment.parser, experiment.config):
        if not flag.startswith("trainer.") or flag.removeprefix("trainer.") in _COMMON_TRAINER_FLAGS:
            shown = "null" if value is None else str(value).lower() if isinstance(value, bool) else value
            print(f"  --{flag} {shown}" if flag != "config" else "  --config FILE")
            if purpose:
                print(f"      {purpose}")
    print("\nEvery other argument of Lightning's Trainer is a --trainer.NAME flag too.")
    if not experiment.config:
        print("Add --config FILE to see the flags of its model and data.")


def describe_error(error: ArgumentError, experiment: "Experiment", flags: list[str]) -> str:
    text = str(error)
    unknown = re.search(r"(?:Option|[Kk]ey) '([\w.+]+)' is not (?:accepted|expected)", text) or re.search(
        r"(?:does not accept (?:option|nested key) '|[Uu]nrecognized arguments: -*)([\w.+-]+)", text
    )
    if unknown:
        return _describe_unknown(unknown[1].replace("init_args.", ""), experiment, flags)
    return describe_cause(error)


def describe_cause(error: ArgumentError) -> str:
    """jsonargparse reports on every level and every member of a union. This keeps the key and the cause."""
    text = str(error)
    lines = [line.strip(" -") for line in text.splitlines()]
    keys = re.findall(r'Parser key "([\w.]+)"', text)
    causes = [line for line in lines if line and not re.match(_BOILERPLATE, line)]
    subject = ".".join(keys).replace("init_args.", "")
    message = " ".join(dict.fromkeys(cause.rstrip(".") + "." for cause in causes[:3]))
    message = re.sub(r"an? <class '(?:\w+\.)*(\w+)'>", r"type \1", message)
    message = re.sub(r"a typing.Literal\[(.*?)\]", r"one of \1", message)
    message = re.sub(r"\. Expected one of ", ", ", message)
    return f"{subject}: {message}" if subject else message


_BOILERPLATE = (
    r"Parser key|Does not validate|Subtypes|Errors:|Given value type|Problem with given|Validation failed:$"
    r"|Expected a <class 'NoneType'>|Given value: (NestedArg|Namespace|OrderedDict|\{)|Expected a path but"
)


def _describe_unknown(key: str, experiment: "Experiment", flags: list[str]) -> str:
    """Finds the nearest known flag, by the longest run of leading arguments that still parses."""
    config = Namespace()
    for count in range(len(flags) - 1, 0, -1):
        with suppress(ArgumentError):
            config = experiment.parser.parse_args(flags[:count])
            break
    known = [flag for flag, _, _ in _flags(experiment.parser, config)]
    given = next(
        (f[2:].partition("=")[0] for f in flags if f.startswith("--") and f.partition("=")[0].endswith(key)),
        key,
    )
    name = given.rpartition(".")[2]
    near = [flag for flag in known if get_close_matches(name, [flag.rpartition(".")[2]], cutoff=0.75)]
    nearest = get_close_matches(given, near, n=1, cutoff=0)
    return f"Unknown key {given!r}. " + (
        f"Did you mean {nearest[0]!r}?" if nearest else "--help lists the keys."
    )


def _flags(parser: ArgumentParser, config: Namespace) -> Iterator[tuple[str, Any, str]]:
    """The name, the value and the purpose of each flag."""
    for section in ("model", "data"):
        if config.get(section):
            yield from _flags_of_class(section, config[section])
    for action in _options(parser):
        if action.dest not in _HIDDEN:
            yield action.dest, config.get(action.dest, action.default), _purpose(action)


def _flags_of_class(prefix: str, spec: Namespace) -> Iterator[tuple[str, Any, str]]:
    parser = ArgumentParser()
    parser.add_class_arguments(import_class(spec.class_path), skip=set(SIZES), fail_untyped=False)
    if recipe := spec.get("init_args.recipe"):  # show what the preset fills in
        with suppress(TypeError):
            spec = spec.clone()
            spec["init_args.recipe"] = Namespace(**vars(Recipe(**vars(recipe)).resolved()))
    for action in _options(parser):
        value = spec.get(f"init_args.{action.dest}")
        if isinstance(value, Namespace) and "class_path" in value:
            yield f"{prefix}.{action.dest}", value.class_path, _purpose(action)
            yield from _flags_of_class(f"{prefix}.{action.dest}", value)
        elif action.dest not in _HIDDEN:
            yield f"{prefix}.{action.dest}", value, _purpose(action)


def _options(parser: ArgumentParser) -> list[argparse.Action]:
    """Without those that only load a whole group from a file, or print help."""
    actions = [a for a in parser._actions if a.option_strings and a.option_strings[0].startswith("-")]
    groups = {action.dest.rpartition(".")[0] for action in actions if not action.dest.endswith(".help")}
    return [a for a in actions if a.dest not in groups and not a.dest.endswith(".help")]


def _purpose(action: argparse.Action) -> str:
    text = " ".join((action.help or "").replace("``", "").replace("%%", "%").split())
    if action.dest.startswith("trainer."):
        text = text.partition(". ")[0]
    return "" if text.startswith(("_EMPTY", "==")) else text
