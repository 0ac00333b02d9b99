"""A cache with a size limit whose hits cost one dictionary look-up."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Bounded(dict[K, V]):
    """Forgets its oldest entries when full. Safe between threads, at the price of sometimes making a value twice."""

    def __init__(self, limit: int) -> None:
        self.limit = limit

    @property
    def full(self) -> bool:
        return len(self) >= self.limit

    def put(self, key: K, value: V) -> V:
        if self.full:
            for oldest in list(self)[: 1 + self.limit // 8]:
                self.pop(oldest, None)
        self[key] = value
        return value
