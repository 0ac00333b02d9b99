"""Providers turn parts of a graph into steps that run on a device."""

from trunkline.providers.interface import Provider, Sizes, Step
from trunkline.providers.run import Run, Signal

__all__ = ["Provider", "Run", "Signal", "Sizes", "Step"]
