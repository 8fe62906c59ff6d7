"""Plain nn.Modules. The data supplies their `input_shape` and `num_outputs`."""

from src.nets.cnn import CNN
from src.nets.mlp import MLP
from src.nets.resnet import ResNet

__all__ = ["CNN", "MLP", "ResNet"]
