"""Questions about tensors, and about the batches and modules that hold them."""

import copy
import dataclasses
import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sized
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .later import Later
from .torch_internals import foreach, uncompiled_name


def tensors_in(value: Any, path: str = "batch") -> Iterator[tuple[str, Tensor]]:
    """Every tensor in nested lists, dicts and objects, with the expression that reaches it."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from tensors_in(item, f"{path}[{key!r}]")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from tensors_in(item, f"{path}[{index}]")
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from tensors_in(getattr(value, field.name), f"{path}.{field.name}")
    else:
        yield from ((f"{path}.{name}", tensor) for name, tensor in _tensor_attributes(value).items())


def _tensor_attributes(value: Any) -> dict[str, Tensor]:
    """Those of a plain object that bundles a batch or a model's outputs."""
    attributes = {} if callable(value) else getattr(value, "__dict__", {})
    return {name: each for name, each in attributes.items() if isinstance(each, Tensor)}


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of nested lists, dicts and objects, with the function applied to each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, MutableMapping):
        mapped = copy.copy(value)
        for key, item in value.items():
            mapped[key] = map_tensors(function, item)
        return mapped
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if attributes := _tensor_attributes(value):
        value = copy.copy(value)
        vars(value).update({name: function(tensor) for name, tensor in attributes.items()})
    return value


def copy_of(batch: Any) -> Any:
    """For running a step more than once, since it may change its batch in place."""
    return map_tensors(Tensor.clone, batch)


def length_of(loader: object) -> int | None:
    try:
        return len(loader) if isinstance(loader, Sized) else None
    except TypeError:  # a DataLoader over a stream
        return None


def dense_values(tensor: Tensor) -> Tensor:
    """Of a sharded tensor, those that this process holds."""
    if tensor.is_sparse:
        return tensor.coalesce().values()
    return tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "to_local")


def own_part(whole: Tensor, mesh: Any) -> Tensor:
    """The rows that FSDP gives to this process. There may be none."""
    rows = -(-len(whole) // mesh.size())
    return whole[rows * mesh.get_local_rank() :][:rows]


def shard_of(whole: Tensor, mesh: Any) -> Tensor:
    from torch.distributed.tensor import DTensor, Shard

    part, strides = own_part(whole, mesh), torch.empty(whole.shape, device="meta").stride()
    part = part.to(mesh.device_type, copy=True, memory_format=torch.contiguous_format)
    return DTensor.from_local(part, mesh, [Shard(0)], shape=whole.shape, stride=strides)


def sharded_like(value: Any, other: Any) -> Any:
    """A whole tensor of the shape of a sharded one becomes its like. Anything else stays as it is."""
    is_whole = isinstance(value, Tensor) and not is_sharded(value) and value.shape == other.shape
    return shard_of(value, other.device_mesh) if is_whole and is_sharded(other) else value


def on_device(number: Tensor | float, device: torch.device) -> Tensor:
    """In fp32. `torch.tensor` would copy it from the host, which waits for the device."""
    if isinstance(number, Tensor) and number.device.type == device.type:
        return number.detach().float()
    return torch.full((), float(number), dtype=torch.float32, device=device)


def spread_of(tensor: Tensor, count: int = 1024) -> Tensor:
    """A copy of about this many values, from all over the tensor and always from the same places."""
    values = dense_values(tensor.detach()).reshape(-1)
    return values[:: len(values) // count | 1].clone()  # an odd stride, or all might lie in one column


def is_zero(tensor: Tensor) -> bool:
    return not dense_values(tensor).count_nonzero()


def is_finite(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or bool(dense_values(tensor.detach()).isfinite().all())


def norms_on_device(tensors: Iterable[Tensor]) -> Tensor:
    values = [dense_values(tensor.detach()) for tensor in tensors]
    if not values:
        return torch.zeros(0)
    norms = foreach("norm", [each.float() if each.dtype.itemsize < 4 else each for each in values])
    return torch.stack([norm.to(norms[0].device) for norm in norms])


def norms_of(tensors: Iterable[Tensor]) -> list[float]:
    return Later(norms_on_device(tensors)).get()


def gradient_norms(parameters: Iterable[Tensor]) -> dict[Tensor, float]:
    """The norm of each gradient that exists."""
    gradients = {p: p.grad for p in parameters if p.grad is not None}
    return dict(zip(gradients, norms_of(gradients.values()), strict=True))


def fingerprint(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Checksums over the bits of each tensor, to tell later whether any value has changed."""
    values = (dense_values(p.detach()) for p in parameters if not nn.parameter.is_lazy(p))
    values = (torch.view_as_real(each) if each.is_complex() else each for each in values)
    return [
        each.view(_INTEGERS[each.dtype.itemsize]).sum(dtype=_INTEGERS[max(4, each.dtype.itemsize)])
        for each in values
    ]


def is_unchanged(parameters: Iterable[Tensor], before: list[Tensor]) -> bool:
    now = fingerprint(parameters)
    if len(now) != len(before) or len({each.device for each in (*now, *before)}) != 1:
        return len(now) == len(before) and all(
            int(this) == int(that) for this, that in zip(now, before, strict=True)
        )
    return bool(Later((torch.stack(now) == torch.stack(before)).all()).get())


def parameter_names(model: nn.Module) -> dict[Tensor, str]:
    """Names for a model's parameters, and for trainable tensors that it keeps without registering them."""
    names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
    for prefix, module in model.named_modules():
        for attribute, value in vars(module).items():
            if not (attribute in _MODULE_ATTRIBUTES or attribute in _LIGHTNING_ATTRIBUTES):
                for name, tensor in _unregistered(value, f"{prefix}.{attribute}".lstrip("."), depth=2):
                    names.setdefault(tensor, name)
    return {tensor: uncompiled_name(name) for tensor, name in names.items()}


_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_LIGHTNING_ATTRIBUTES = frozenset({"_hparams", "_hparams_initial"})  # they can hold a copy of the net


def _unregistered(value: Any, path: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, nn.Module):
        yield from value.named_parameters(prefix=path)
    elif isinstance(value, Tensor) and value.is_leaf and value.requires_grad:
        yield path, value
    elif depth and isinstance(value, dict | list | tuple) and len(value) <= 1000:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            label = "…" if isinstance(key, Tensor) else repr(key)  # printing a tensor is slow
            yield from _unregistered(item, f"{path}[{label}]", depth - 1)


def put_back(model: nn.Module, state: Mapping[str, Any]) -> None:
    """In place. `load_state_dict` may swap tensors, which a graph that is still held forbids."""
    for name, value in model.state_dict().items():
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(state[name]):
            value.copy_(state[name])


def can_keep_statistics(module: nn.Module) -> bool:
    """Whether it is a BatchNorm or an InstanceNorm."""
    return hasattr(module, "track_running_stats")


def has_own_parameters(module: nn.Module) -> bool:
    return next(module.parameters(recurse=False), None) is not None


def device_of(model: nn.Module) -> torch.device:
    return next((p.device for p in model.parameters()), torch.device("cpu"))


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def with_gradients(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


def rate_of(optimizer: Optimizer) -> float:
    return max(float(group.get("lr") or 0) for group in optimizer.param_groups)


def living(wanted: type) -> list[Any]:
    """Every object of this class in the program. It takes a fifth of a second, so ask once."""
    everything = gc.get_objects()
    # With an abstract class, issubclass would take seconds.
    chosen = {kind for kind in set(map(type, everything)) if wanted in kind.__mro__}
    return [each for each in everything if type(each) in chosen]
