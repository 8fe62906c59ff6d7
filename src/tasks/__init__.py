"""LightningModules: what is learned."""

from src.tasks.base import Task
from src.tasks.classification import Classification

__all__ = ["Classification", "Task"]
