"""Sees the calls that torch has no hook for: backward, clipping, and the gradient scaler.

Each spy passes the call to the listeners' method of the same name, which must make the real call.
A listener that `is_paused` is passed over.
The patches exist only while someone listens.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils import clip_grad
from torch.utils.data import DataLoader


def _body_of(function: Any) -> tuple[Any, str]:
    """Where a clipping function's no_grad wrapper keeps the real one.

    A spy put there is reached under every name, even one imported before the spy existed.
    """
    while hasattr(function.__wrapped__, "__wrapped__"):  # someone else has wrapped it too
        function = function.__wrapped__
    return function.__closure__[function.__code__.co_freevars.index("func")], "cell_contents"


_TARGETS: dict[str, tuple[Any, str]] = {
    "backward": (torch.autograd, "backward"),  # Tensor.backward looks this up on every call
    "clip_norm": _body_of(clip_grad.clip_grad_norm_),
    "clip_with_norm": _body_of(clip_grad._clip_grads_with_norm_),
    "clip_value": _body_of(clip_grad.clip_grad_value_),
    "scaler_scale": (torch.amp.GradScaler, "scale"),
    "scaler_step": (torch.amp.GradScaler, "step"),
    "scaler_unscale": (torch.amp.GradScaler, "unscale_"),
    "loader_start": (DataLoader, "__iter__"),
}
_listeners: list[Any] = []
_originals: dict[str, Callable[..., Any]] = {}


def listen(listener: Any) -> Callable[[], None]:
    """Starts to pass calls to the listener, and returns the function that stops it."""
    if not _listeners:
        for name, (owner, attribute) in _TARGETS.items():
            _originals[name] = getattr(owner, attribute)
            setattr(owner, attribute, _spy(name, _originals[name]))
    _listeners.append(listener)

    def stop() -> None:
        _listeners.remove(listener)
        if not _listeners:
            for name, (owner, attribute) in _TARGETS.items():
                setattr(owner, attribute, _originals.pop(name))

    return stop


def _spy(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def spy(*args: Any, **kwargs: Any) -> Any:
        call = original
        for listener in _listeners:
            if not listener.is_paused:
                call = functools.partial(getattr(listener, name), call)
        return call(*args, **kwargs)

    return torch.compiler.disable(spy)  # inside a compiled step it must still run as Python
