"""surefit: a Lightning project in which a training run cannot fail silently."""
