"""From a canonical graph to steps that run."""

from trunkline.plan.program import Program
from trunkline.plan.settings import Settings

__all__ = ["Program", "Settings"]
