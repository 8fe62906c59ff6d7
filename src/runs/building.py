"""Builds objects from the class paths in a checkpoint, which may come from anyone."""

import copy
import dataclasses
import enum
import importlib
import inspect
import typing
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from src.errors import InputError, require

# These go from the data to the arguments of the same name in the task and the net.
SIZES = ("input_shape", "num_outputs", "num_classes", "target_scale", "characters")

_TRUSTED_PACKAGES = (
    "src.",
    "torch.nn.",
    "torchvision.models.",
    "torchvision.transforms.",
    "torchmetrics.",
    "lightning.pytorch.",
)
_PARTS = (nn.Module, Dataset)


def import_class(class_path: str) -> Any:
    module, _, name = class_path.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot import {class_path}: {error}. Run this inside the project that has it."
        ) from error


def fill_sizes(spec: dict[str, Any], data: object) -> dict[str, Any]:
    """A model's spec with the sizes that the data gave to it and to its net, and with nothing to download."""
    spec = copy.deepcopy(spec)
    for part in (spec, spec.get("init_args", {}).get("net")):
        if _is_spec(part):
            if (part.get("init_args") or {}).get("pretrained") is True:
                part["init_args"]["pretrained"] = False
            for size in SIZES:
                if size in parameters_of(import_class(part["class_path"])) and hasattr(data, size):
                    part.setdefault("init_args", {})[size] = getattr(data, size)
    return spec


def build(spec: dict[str, Any], kind: type | tuple[type, ...], trust: bool = False, **changes: Any) -> Any:
    """The object that a spec describes. Unless trusted, it must be of the given kind, from a known package.

    jsonargparse is not used for this, because it would import any string that stands in a class's place.
    """
    found = resolve(spec["class_path"], kind, trust)
    parameters = parameters_of(found)
    arguments = (spec.get("init_args") or {}) | (spec.get("dict_kwargs") or {}) | changes
    return found(**{name: _convert(value, parameters.get(name), trust) for name, value in arguments.items()})


def resolve(class_path: str, kind: type | tuple[type, ...], trust: bool) -> Any:
    refusal = (
        f"The run asks for {class_path}, which is not a model or data class of this project, torch or "
        "Lightning. If you trust where the run came from, add --trust, or pass trust=True."
    )
    require(trust or (class_path.startswith(_TRUSTED_PACKAGES) and "__" not in class_path), refusal)
    found = import_class(class_path)
    is_expected = inspect.isclass(found) and issubclass(found, kind)
    require(trust or (is_expected and found.__module__.startswith(_TRUSTED_PACKAGES)), refusal)
    return found


def _convert(value: Any, hint: Any, trust: bool) -> Any:
    """Turns a plain value back into what the signature asks for."""
    if _is_spec(value):
        return build(value, _PARTS, trust)
    for option in (hint, *typing.get_args(hint)):
        origin = typing.get_origin(option) or option
        if isinstance(value, dict) and dataclasses.is_dataclass(origin):
            hints = typing.get_type_hints(origin)
            return origin(**{name: _convert(item, hints.get(name), trust) for name, item in value.items()})  # type: ignore[operator]
        if isinstance(value, list) and origin is tuple:
            return tuple(_convert(item, None, trust) for item in value)
        if isinstance(value, str) and inspect.isclass(origin):
            if issubclass(origin, enum.Enum):
                return origin[value]
            if issubclass(origin, Path):
                return Path(value)
            if origin in (type, Callable) and str not in typing.get_args(hint):
                return resolve(value, _PARTS, trust)
    if isinstance(value, list):
        return [_convert(item, None, trust) for item in value]
    if isinstance(value, dict):
        return {key: _convert(item, None, trust) for key, item in value.items()}
    return value


def parameters_of(factory: Any) -> dict[str, Any]:
    """The type of each argument, with those that **kwargs passes on to base classes."""
    parameters: dict[str, Any] = {}
    functions = [
        vars(base)["__init__"] for base in getattr(factory, "__mro__", []) if "__init__" in vars(base)
    ]
    for function in functions or [factory]:
        hints = {}
        with suppress(NameError, TypeError):
            hints = typing.get_type_hints(function)
        listed = inspect.signature(function).parameters.values()
        named = [
            p.name for p in listed if p.name != "self" and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        ]
        parameters = {name: hints.get(name) for name in named} | parameters
        if not any(p.kind is p.VAR_KEYWORD for p in listed):
            break
    return parameters


def _is_spec(value: Any) -> typing.TypeGuard[dict[str, Any]]:
    return isinstance(value, dict) and "class_path" in value
