"""Forward hooks that do not spread into copies of a model, nor into compiled code."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn


class Hook:
    """Wraps a forward hook or pre-hook. It never changes what the module takes or returns."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        if not torch.compiler.is_compiling() and self._function is not None:
            self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()  # a weight average made during the run gets a hook that does nothing


def entry_points(model: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that can be called: the model, or the members of a container."""
    if type(model).forward is nn.Module.forward:
        for child in model.children():
            yield from entry_points(child)
    elif not isinstance(model, torch.jit.ScriptModule):  # these take no hooks
        yield model


def module_names(model: nn.Module) -> dict[nn.Module, str]:
    names = {
        module: name.replace("._orig_mod", "").replace("_orig_mod.", "")
        for name, module in model.named_modules()
    }
    return {module: name or type(module).__name__ for module, name in names.items()}
