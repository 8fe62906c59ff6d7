"""The run folder: what a run writes, and how to open it again."""

from src.runs.loading import load

__all__ = ["load"]
