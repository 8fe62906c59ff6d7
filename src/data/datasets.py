from collections.abc import Sized
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset, Subset

from src.data.base import DataModule, Splits
from src.data.splitting import split_indices
from src.errors import require


class Datasets(DataModule):
    """Your own torch Datasets, each given by its class path.

    Args:
        train: The training samples.
        val: Unless set, held out from `train`, with whatever augmentation that has.
        test: Likewise.
        classes: The label of each class index. Unless set, those of `train`, or its integer targets.
        val_share: The share held out for validation, if `val` is not set.
        test_share: The share held out for the test, if `test` is not set.
        split_seed: Decides which samples are held out. The seed of the run does not.
    """

    def __init__(
        self,
        train: Dataset,
        val: Dataset | None = None,
        test: Dataset | None = None,
        classes: list[Any] | None = None,
        val_share: float = 0.1,
        test_share: float = 0.1,
        split_seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._given = Splits(train, val, test, classes or getattr(train, "classes", None))
        self.val_share, self.test_share, self.split_seed = val_share, test_share, split_seed

    def load_splits(self) -> Splits:
        given = self._given
        if isinstance(given.train, IterableDataset):  # nothing can be held out from a stream
            return given
        require(isinstance(given.train, Sized), f"{type(given.train).__name__} needs a __len__.")
        require(not self.fold or given.val is None, "Folds are cut from data.train, so leave data.val unset.")
        labels = _class_indices(given.train)
        classes = given.classes or (None if labels.is_floating_point() else range(int(labels.max()) + 1))
        shares = [self.test_share * (given.test is None), self.val_share * (given.val is None)]
        train, test, val = split_indices(labels, shares, self.split_seed)
        train, val = self.refold(train, val, labels)
        val_set, test_set = (
            Subset(given.train, part.tolist()) if len(part) else own
            for part, own in ((val, given.val), (test, given.test))
        )
        return Splits(Subset(given.train, train.tolist()), val_set, test_set, classes)


def _class_indices(dataset: Any) -> torch.Tensor:
    """Each sample's, if a sample ends in one whole number. Otherwise zeros, as floats."""
    require(len(dataset), f"{type(dataset).__name__} has no samples.")
    last = _last_of(dataset[0])
    if not (isinstance(last, int) or (getattr(last, "ndim", None) == 0 and isinstance(last.item(), int))):
        return torch.zeros(len(dataset))
    known = getattr(dataset, "targets", None)  # as in torchvision, and much faster than reading every sample
    if known is not None and len(known) == len(dataset) and known[0] == last:
        return torch.as_tensor(known).long()
    return torch.tensor([int(_last_of(dataset[index])) for index in range(len(dataset))])


def _last_of(sample: Any) -> Any:
    parts = list(sample.values()) if isinstance(sample, dict) else sample
    return parts[-1] if isinstance(parts, list | tuple) else None
