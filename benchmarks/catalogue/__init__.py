"""Small real training runs, each with one mistake in it or none."""

from benchmarks.catalogue import data_faults, healthy, learning_faults, loop_faults, model_faults
from benchmarks.catalogue.run import CASES

__all__ = ["CASES", "data_faults", "healthy", "learning_faults", "loop_faults", "model_faults"]
