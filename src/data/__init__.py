"""LightningDataModules: one file a source.

Give a Dataset to datasets.py, or copy digits.py. You need not read what the sources use: loading, workers,
splitting, fingerprint, folders, image_files, encodings, downloads and tables/.
"""

from contextlib import suppress

from src.data.base import DataModule, Inputs, Splits
from src.data.datasets import Datasets
from src.data.digits import Digits
from src.data.images import ImageDataModule
from src.data.splitting import split_indices

# An example's file may have been deleted.
with suppress(ModuleNotFoundError):
    from src.data.cifar10 import CIFAR10
with suppress(ModuleNotFoundError):
    from src.data.fashion_mnist import FashionMNIST

__all__ = [
    "CIFAR10",
    "DataModule",
    "Datasets",
    "Digits",
    "FashionMNIST",
    "ImageDataModule",
    "Inputs",
    "Splits",
    "split_indices",
]
