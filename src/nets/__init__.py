"""Plain nn.Modules. The data supplies their `input_shape` and `num_outputs`."""

from contextlib import suppress

from src.nets.cnn import CNN
from src.nets.mlp import MLP

with suppress(ModuleNotFoundError):  # an example's file may have been deleted
    from src.nets.resnet import ResNet

__all__ = ["CNN", "MLP", "ResNet"]
