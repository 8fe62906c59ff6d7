"""Training a model that does not fit on one device, on torch's FSDP2."""

from surefit.sharding.strategy import Sharded, evaluating

__all__ = ["Sharded", "evaluating"]
