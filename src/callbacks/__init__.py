"""Lightning callbacks. The guards work with any LightningModule and a stock Trainer."""

from src.callbacks.compiling import Compile
from src.callbacks.defaults import default_callbacks
from src.callbacks.grad_norm import GradNormLogger
from src.callbacks.learning import LearningGuard
from src.callbacks.nan import NaNGuard
from src.callbacks.profiling import Profile
from src.callbacks.step_order import StepOrderGuard
from src.callbacks.throughput import ThroughputLogger
from src.callbacks.weight_average import WeightAverage

__all__ = [
    "Compile",
    "GradNormLogger",
    "LearningGuard",
    "NaNGuard",
    "Profile",
    "StepOrderGuard",
    "ThroughputLogger",
    "WeightAverage",
    "default_callbacks",
]
