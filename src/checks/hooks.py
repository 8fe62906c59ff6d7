"""Forward hooks that do not spread into copies of a model, nor into compiled code."""

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

_copies: WeakSet[nn.Module] = WeakSet()


class Hook:
    """Wraps a forward hook or pre-hook. It never changes what the module takes or returns."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        if not torch.compiler.is_compiling() and self._function is not None:
            self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()  # a model that is pickled during the run gets a hook that does nothing

    def __deepcopy__(self, memo: dict[int, Any]) -> "Hook":
        # The memo holds the copy of the module that is being made. It has no hooks yet, so come back later.
        _copies.update(each for each in memo.values() if isinstance(each, nn.Module))
        return Hook()

    @staticmethod
    def remove_copies() -> None:
        """Cleans the weight averages and snapshots that were made while hooks were in place."""
        for module in list(_copies):
            for hooks in (module._forward_hooks, module._forward_pre_hooks):
                for key in [
                    key for key, hook in hooks.items() if isinstance(hook, Hook) and not hook._function
                ]:
                    del hooks[key]
                    for flags in ("hooks_with_kwargs", "hooks_always_called", "pre_hooks_with_kwargs"):
                        getattr(module, f"_forward_{flags}").pop(key, None)
        _copies.clear()


def entry_points(model: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that can be called: the model, or the members of a container."""
    if isinstance(model, torch.jit.ScriptModule):  # it takes no hooks
        return
    if type(model).forward is nn.Module.forward:
        for child in model.children():
            yield from entry_points(child)
    else:
        yield model


def module_names(model: nn.Module) -> dict[nn.Module, str]:
    names = {
        module: name.replace("._orig_mod", "").replace("_orig_mod.", "")
        for name, module in model.named_modules()
    }
    return {module: readable(name) or type(module).__name__ for module, name in names.items()}


def readable(name: str) -> str:
    """The members of a bare Sequential are called 0, 1 and so on."""
    return f"layer {name}" if name.isdigit() else name
