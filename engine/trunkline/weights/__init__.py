"""The initializer registry: every constant tensor of the process exists once."""

from trunkline.weights.memory import allocate
from trunkline.weights.registry import Weight, derive, intern, intern_from

__all__ = ["Weight", "allocate", "derive", "intern", "intern_from"]
