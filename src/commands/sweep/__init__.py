"""`sweep`: a search for settings, or one config repeated."""

from src.commands.sweep.command import main

__all__ = ["main"]
