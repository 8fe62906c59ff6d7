"""surefit: a Lightning project in which a training run cannot fail silently."""

__version__ = "0.2.0"
