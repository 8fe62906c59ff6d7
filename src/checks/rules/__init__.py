"""One file for each family of faults. The callbacks, `watch` and `doctor` all use these."""

from .clearing import ErasedGradients, StaleGradients
from .clipping import ClippingOrder
from .curves import Diverging, LossAtChance
from .gradient_flow import NoGradient, VanishingGradient
from .modes import TrainingMode
from .parameters import OptimizerMismatch, WeightsNotUpdating
from .retention import GraphRetention
from .schedule import Scheduling
from .units import DeadUnits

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
LEARNING_RULES = (Diverging, DeadUnits, NoGradient, VanishingGradient, LossAtChance)
