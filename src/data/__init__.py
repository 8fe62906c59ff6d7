"""LightningDataModules: one file a source."""

from src.data.base import DataModule, Inputs, Splits
from src.data.cifar10 import CIFAR10
from src.data.digits import Digits
from src.data.fashion_mnist import FashionMNIST
from src.data.images import ImageDataModule
from src.data.splitting import split_indices

__all__ = [
    "CIFAR10",
    "DataModule",
    "Digits",
    "FashionMNIST",
    "ImageDataModule",
    "Inputs",
    "Splits",
    "split_indices",
]
