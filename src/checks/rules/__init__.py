"""One file for each family of faults. The callbacks, `watch` and `doctor` all use these."""

from .clearing import ErasedGradients, StaleGradients
from .clipping import ClippingOrder
from .modes import TrainingMode
from .parameters import OptimizerMismatch, WeightsNotUpdating
from .retention import GraphRetention
from .schedule import Scheduling

# Where two rules could explain the same thing, the more specific one comes first.
LOOP_RULES = (
    OptimizerMismatch,
    StaleGradients,
    ErasedGradients,
    ClippingOrder,
    TrainingMode,
    Scheduling,
    WeightsNotUpdating,
    GraphRetention,
)
