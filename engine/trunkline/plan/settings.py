from collections.abc import Sequence
from dataclasses import dataclass

from trunkline.providers import Provider


@dataclass(frozen=True)
class Settings:
    """What a session asks of its plans."""

    providers: Sequence[Provider]
    """In order of preference. NumPy runs what none of them claims."""
    optimise: bool = True
    by_priority: bool = False
    pack_tokens: bool = True
