"""LightningModules: what is learned.

Copy regression.py or classification.py, or run `new task NAME`. You need not read what the base class uses:
losses, prediction, samples, and the files that begin with an underscore.
"""

from src.tasks.base import Task
from src.tasks.classification import Classification
from src.tasks.regression import Regression

__all__ = ["Classification", "Regression", "Task"]
