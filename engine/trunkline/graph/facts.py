"""What shape rules may take for granted about symbolic sizes.

A plan is made for the likely case: sizes that meet in a broadcast are equal, a slice fits, nothing is empty. Each such
guess is recorded as a guard. A run that breaks one is planned again for its own shapes, so a guess is never a risk.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count, zip_longest

from trunkline.graph.dims import Dim, Expr, lower_bound, symbol, symbols_in


class ShapeError(ValueError):
    """The shapes can never be valid for the operator."""


class Facts:
    """The symbols and guards of one graph. Without `speculate`, nothing is guessed and symbols may be zero."""

    def __init__(self, *, speculate: bool) -> None:
        self.speculate = speculate
        self.guards: set[Expr] = set()
        """Each must come out zero or positive."""
        self.equalities: set[tuple[Dim, Dim]] = set()
        self.taken_as_positive: set[str] = set()
        """The symbols of proofs that hold only if they are not zero."""
        self._numbers = count()

    def fresh(self) -> Expr:
        return symbol(next(self._numbers))

    def guessed_about(self) -> set[str]:
        """The symbols that a run must read to know that it got the right answer."""
        return self.taken_as_positive | symbols_in(self.guards)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Facts] = ContextVar("facts")


def fresh() -> Expr:
    """A size that only the data decides. It must stand alone as a dimension of an output, where the run reads it."""
    return _current.get().fresh()


def proven_at_least(dim: Dim, least: Dim) -> bool:
    facts, slack = _current.get(), dim - least
    if lower_bound(slack, 0) >= 0:
        return True
    if proven := facts.speculate and lower_bound(slack, 1) >= 0:
        facts.taken_as_positive |= symbols_in([slack])
    return proven


def guess_at_least(dim: Dim, least: Dim) -> bool:
    """True if the rule may go on as if `dim >= least`: it is proven, or it is now guarded."""
    facts, slack = _current.get(), dim - least
    if proven_at_least(dim, least):
        return True
    if isinstance(slack, int) or proven_at_least(least, dim + 1) or not facts.speculate:
        return False
    facts.guards.add(slack)
    return True


def require_at_least(dim: Dim, least: Dim, problem: str) -> None:
    """No valid run has `dim < least`."""
    if not guess_at_least(dim, least) and proven_at_least(least, dim + 1):
        raise ShapeError(problem)


def require_equal(a: Dim, b: Dim, problem: str = "sizes differ") -> Dim:
    """No valid run has `a != b`. Returns the simpler of the two."""
    if a == b:
        return a
    if isinstance(a - b, int):
        raise ShapeError(f"{problem}: {a} and {b}")
    require_at_least(a, b, problem)
    require_at_least(b, a, problem)
    _current.get().equalities.add((a, b))
    return min(a, b, key=lambda dim: (isinstance(dim, Expr), len(str(dim)), str(dim)))


def broadcast(*shapes: Sequence[Dim]) -> tuple[Dim, ...]:
    """NumPy's broadcasting. A symbolic size is guessed not to stretch, so only a literal 1 does."""
    result = []
    for sizes in zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1):
        first, *others = list(dict.fromkeys(size for size in sizes if size != 1)) or [1]
        for other in others:
            if _current.get().speculate or (isinstance(first, int) and isinstance(other, int)):
                first = require_equal(first, other, "sizes do not broadcast")
            elif isinstance(first, Expr):
                first = other if isinstance(other, int) else fresh()
        result.append(first)
    return tuple(reversed(result))
