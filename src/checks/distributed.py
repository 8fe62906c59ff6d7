"""Agreement between the processes of a run. Every process must make each call; alone, they cost nothing."""

from typing import TypeVar

import torch
import torch.distributed as dist

_Value = TypeVar("_Value")


def is_shared() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def highest(value: int) -> int:
    """Over all processes. For a flag: whether any has set it."""
    if not is_shared():
        return value
    tensor = torch.tensor(int(value), device="cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return int(tensor)


def gather(value: _Value) -> list[_Value]:
    """Each process's value, by rank."""
    if not is_shared():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
