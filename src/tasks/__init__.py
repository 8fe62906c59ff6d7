"""LightningModules: what is learned."""

from src.tasks.base import Task
from src.tasks.classification import Classification
from src.tasks.regression import Regression

__all__ = ["Classification", "Regression", "Task"]
