"""Who holds which weights: logical and resident bytes by model."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

ModelId = tuple[str, str]
"""Name and version."""


@dataclass(slots=True)
class ModelMemory:
    name: str
    version: str
    logical_bytes: int = 0
    """What the model would hold if it were loaded alone."""
    resident_bytes: int = 0
    """Its part of what is held: each buffer is divided equally among its users."""
    exclusive_bytes: int = 0
    """What unloading it would free."""
    shares_with: Counter[ModelId] = field(default_factory=Counter)


@dataclass(frozen=True, slots=True)
class Sharing:
    logical_bytes: int
    resident_bytes: int
    models: list[ModelMemory]
    groups: Counter[tuple[ModelId, ...]]
    """Bytes held, by exactly which models use them."""


def measure_sharing(usages: Mapping[ModelId, Mapping[Hashable, int]]) -> Sharing:
    """Summarise each model's buffers, given as sizes by the registry's key."""
    users: defaultdict[Hashable, list[ModelId]] = defaultdict(list)
    for model, usage in usages.items():
        for key in usage:
            users[key].append(model)
    # Buffers are grouped by their users first, so that pairs of models are visited once a group, not once a buffer.
    groups: Counter[tuple[ModelId, ...]] = Counter()
    for key, group in users.items():
        groups[tuple(group)] += usages[group[0]][key]

    models = {model: ModelMemory(*model) for model in usages}
    for members, nbytes in groups.items():
        for model in members:
            memory = models[model]
            memory.logical_bytes += nbytes
            memory.resident_bytes += nbytes // len(members)
            memory.exclusive_bytes += nbytes if len(members) == 1 else 0
            memory.shares_with.update({peer: nbytes for peer in members if peer != model})
    logical = sum(memory.logical_bytes for memory in models.values())
    return Sharing(logical, groups.total(), list(models.values()), groups)
