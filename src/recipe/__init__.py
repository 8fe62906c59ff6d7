"""How a net is trained: optimiser, schedule, initialisation and the use of the hardware."""

from src.recipe.initialization import initialize
from src.recipe.optimizers import make_optimizer
from src.recipe.schedules import make_scheduler
from src.recipe.settings import Recipe

__all__ = ["Recipe", "initialize", "make_optimizer", "make_scheduler"]
