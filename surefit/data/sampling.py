"""The order of the samples. It depends on the seed and the epoch alone."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DistributedSampler

from surefit.errors import require

_GROUPS_A_POOL = 250  # larger pools have less padding, and smaller ones mix the lengths more


HOLE = -1  # in a batch that is short of samples


class Dealing:
    """How an epoch is cut into batches for the processes, and how that goes on when their number changes.

    Attributes:
        size: The samples of a global batch.
        group: The samples of one update.
        first_batch: With `first_sample`, where in this epoch batches of this size began.
        ordered_for: The group for which this epoch was ordered.
    """

    def __init__(self, batch_size: int = 1, batches_an_update: int = 1) -> None:
        self.world, self.rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
        self.batch_size, self.size = batch_size, batch_size * self.world
        self.group = self.size * batches_an_update
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self.first_batch, self.first_sample, self.ordered_for = 0, 0, self.group

    def place(self, batch: int) -> dict[str, int]:
        """Where the epoch stands before this batch."""
        samples = self.first_sample + (batch - self.first_batch) * self.size
        return {key: getattr(self, key) for key in _PLACE} | {"samples": samples}

    def go_to(self, batch: int, place: dict[str, int]) -> int:
        """Returns the batch that goes on from that place."""
        self.first_batch, self.first_sample, self.ordered_for = (place[key] for key in _PLACE[:3])
        if (place["size"], place["group"]) == (self.size, self.group):
            return batch
        self.first_sample = place["samples"]
        self.first_batch = self.first_sample // self.group * (self.group // self.size)
        return self.first_batch


_PLACE = ("first_batch", "first_sample", "ordered_for", "size", "group")


class EpochSampler(DistributedSampler):
    """Yields `epoch * size + index`, so that persistent workers learn the epoch with each batch.

    As a DistributedSampler it is left in place by Lightning, whose own would pad evaluation sets.

    Attributes:
        lengths: If set, the samples of one update, in all processes, are of similar length.
    """

    def __init__(self, size: int, training: bool, seed: int, dealing: Dealing | None = None) -> None:
        self.dealing = dealing = dealing or Dealing()
        super().__init__(range(size), dealing.world, dealing.rank, shuffle=training, seed=seed)  # type: ignore[arg-type]
        self.size = size
        self.lengths: Sequence[int] | None = None
        self._skipped = 0  # batches at the start of the next epoch that a resumed run has done

    def __len__(self) -> int:
        if self.shuffle:  # every process must take the same number of steps
            return self.size // self.num_replicas
        return len(range(self.rank, self.size, self.num_replicas))

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self.dealing.begin_epoch()

    def place(self, batch: int) -> dict[str, int]:
        dealing = self.dealing
        shares = self._shares()[: batch - dealing.first_batch]
        holes = len(shares) * dealing.size - sum(shares)
        return (place := dealing.place(batch)) | {"samples": place["samples"] - holes}

    def go_to(self, batch: int, place: dict[str, int] | None) -> tuple[int, int]:
        """The batch to go on with, and how many batches before it the loader must still read: none."""
        dealing = self.dealing
        if place is not None:
            batch = dealing.go_to(batch, place)
            if batch >= (batches := self._batches()):  # what is left fills no batch, and makes a short one
                an_update = dealing.group // dealing.size
                batch = dealing.first_batch = (batches - 1) // an_update * an_update
            require(
                min(self._shares(), default=dealing.world) >= dealing.world,
                f"Too few samples of this epoch are left for {dealing.world} processes. Finish the epoch "
                "with as many as before.",
            )
        self._skipped = batch
        return batch, 0

    def _batches(self) -> int:
        return max(1, self.size // self.dealing.size)

    def _shares(self) -> list[int]:
        """The sizes of the short batches by which an epoch that was cut otherwise gets back in step."""
        dealing = self.dealing
        if dealing.first_sample == dealing.first_batch * dealing.size:
            return []
        count = min(2 * dealing.group // dealing.size, self._batches() - dealing.first_batch)
        end = (dealing.first_batch + count) * dealing.size
        if dealing.first_batch + count == self._batches():  # there is room for those that are usually dropped
            end = min(self.size, dealing.first_sample + count * dealing.size)
        share, rest = divmod(end - dealing.first_sample, count)
        return [share + (index < rest) for index in range(count)]

    def __iter__(self) -> Iterator[int]:
        dealing, epoch, skipped, self._skipped = self.dealing, self.epoch * self.shuffle, self._skipped, 0
        generator = torch.Generator().manual_seed(mix(self.seed, -1 - epoch) if self.shuffle else 0)
        order = torch.randperm(self.size, generator=generator) if self.shuffle else torch.arange(self.size)
        if self.lengths is not None:
            order = by_length(order, torch.as_tensor(self.lengths), dealing.ordered_for, generator)
        order += epoch * self.size
        if shares := self._shares():
            short = order[dealing.first_sample :][: sum(shares)].split(shares)
            filled = torch.cat([F.pad(each, (0, dealing.size - len(each)), value=HOLE) for each in short])
            slots = order[dealing.first_batch * dealing.size :][: len(filled)]
            slots.copy_(filled[: len(slots)])
        self.epoch += 1  # for loops that never call set_epoch
        own = order[self.rank :: self.num_replicas][skipped * dealing.batch_size : len(self)]
        for part in own.split(2**16):  # in parts, since a list is five times larger than the tensor
            yield from part.tolist()


def by_length(order: Tensor, lengths: Tensor, group: int, generator: torch.Generator) -> Tensor:
    """Sorts each pool of samples by length, cuts it into groups, and shuffles those.

    The samples that fill no group stay last and unsorted, so that `drop_last` favours no length.
    """
    whole = len(order) - len(order) % group
    pools = [pool[lengths[pool].argsort(stable=True)] for pool in order[:whole].split(group * _GROUPS_A_POOL)]
    groups = torch.cat(pools).view(-1, group)
    return torch.cat([groups[torch.randperm(len(groups), generator=generator)].flatten(), order[whole:]])


def mix(seed: int, key: int) -> int:
    """Unlike a sum, this keeps the streams of neighbouring seeds apart. Hashes of integers are stable."""
    return hash((seed, 2 * key)) % 2**32  # doubled, as -1 and -2 have the same hash
