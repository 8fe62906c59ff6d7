"""Splits samples into training and held-out parts."""

import torch
from torch import Tensor

from src.errors import require


def split_indices(labels: Tensor, shares: list[float], seed: int = 0) -> list[Tensor]:
    """The indices of the training part, then of one held-out part for each share.

    Every class is divided in proportion, and keeps at least one sample for training. scikit-learn's
    splitter is not used because it refuses rare classes, and takes a second to import.

    Args:
        labels: A class index for each sample. Real-valued targets give a plain random split.
        shares: The share of all samples in each held-out part.
        seed: The same seed gives the same split.
    """
    require(
        all(0 <= share < 1 for share in shares) and sum(shares) < 1,
        f"The held-out shares must be 0 or more and add up to less than 1, not {shares}.",
    )
    if labels.is_floating_point() or labels.ndim > 1:
        labels = torch.zeros(len(labels), dtype=torch.long)
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(labels), generator=generator)
    order = order[labels[order].argsort(stable=True)]

    # A sample's place is how far through its own class it lies, so any range of places is stratified.
    counts = labels[order].unique_consecutive(return_counts=True)[1]
    starts = (counts.cumsum(0) - counts).repeat_interleave(counts)
    ranks, sizes = torch.arange(len(labels)) - starts, counts.repeat_interleave(counts)
    places = torch.where(ranks == sizes - 1, 2.0, (ranks.double() + 0.5) / sizes)
    order = order[places.argsort(stable=True)]

    held_out = [max(1, round(share * len(labels))) if share else 0 for share in shares]
    require(
        sum(held_out) <= len(labels) - len(counts),
        f"{len(labels)} samples are too few to hold out {sum(held_out)} and still train on every class.",
    )
    *parts, train = order.split([*held_out, len(labels) - sum(held_out)])
    return [part.sort().values for part in (train, *parts)]
