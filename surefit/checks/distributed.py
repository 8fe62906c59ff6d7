"""Agreement between the processes of a run. Every process must make each call; alone, they cost nothing."""

from functools import cache
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .codes import ALL_CODES
from .findings import Report, Withdrawal
from .torch_internals import default_store

_Value = TypeVar("_Value")


def is_shared() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _hosts() -> Any:
    """A group that talks from host to host, and so never waits for a device."""
    return None if dist.get_backend() == "gloo" else _gloo_beside(dist.group.WORLD)


@cache
def _gloo_beside(world: Any) -> Any:
    return dist.new_group(backend="gloo")


class Vote:
    """The highest of the processes' values. It is cast now and counted later, so that nobody waits."""

    def __init__(self, value: int) -> None:
        self._value, self._work = torch.tensor(int(value)), None
        if is_shared():
            self._work = dist.all_reduce(self._value, dist.ReduceOp.MAX, _hosts(), async_op=True)

    def result(self) -> int:
        if self._work is not None:
            self._work.wait()
        return int(self._value)


def highest(value: int) -> int:
    """Over all processes. For a flag: whether any has set it."""
    return Vote(value).result() if is_shared() else value


def gather(value: _Value) -> list[_Value]:
    """Each process's value, by rank."""
    if not is_shared():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value, _hosts())
    return values


def share_findings(reports: list[Report]) -> None:
    """What one process has found, all act on. Raised by one alone, it would leave the others waiting."""
    own = [(index, news) for index, report in enumerate(reports) for news in report.unshared or []]
    if not highest(bool(own)):
        return
    for index, news in own:
        reports[index].unshared = []
        if news in reports[index].findings:
            reports[index].findings.remove(news)
            reports[index].reported.discard(news.code)
    everyones = list(chain(*gather(own)))
    # A NaN in one process's data is a NaN gradient in all the others, so causes go before symptoms.
    codes = list(ALL_CODES)
    findings = [(index, news) for index, news in everyones if not isinstance(news, Withdrawal)]
    for index, finding in sorted(
        findings, key=lambda each: (codes.index(each[1].code), each[1].where is None)
    ):
        if reports[index].record(finding) and (dist.get_rank() == 0 or finding.severity == "error"):
            reports[index].announce(finding)
    for index, news in everyones:
        if isinstance(news, Withdrawal):
            reports[index].forget(news.finding.code)
            if dist.get_rank() == 0:
                reports[index].announce(news)


def post(key: str, value: str) -> None:
    """Leaves a value for the other processes. Nobody waits, so they need not be watched."""
    if is_shared() and (store := default_store()) is not None:
        store.set(f"surefit/{key}/{dist.get_rank()}", value)


def posted_by_next(key: str) -> str | None:
    if not is_shared() or (store := default_store()) is None:
        return None
    name = f"surefit/{key}/{(dist.get_rank() + 1) % dist.get_world_size()}"
    return store.get(name).decode() if store.check([name]) else None
