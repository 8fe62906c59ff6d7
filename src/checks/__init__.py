"""Finds the mistakes that do not raise. It needs torch alone, so this folder can be copied anywhere."""

from .findings import Finding, TrainingFault

__all__ = ["Finding", "TrainingFault"]
