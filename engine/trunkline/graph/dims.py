"""Symbolic sizes: integer polynomials in a normal form, so that `==` proves equality.

An atom is Python source for a value that is never negative: a symbol such as `s3`, or a floor division of such
values. Symbols are numbered by the engine, so no text from a model ever reaches `evaluator`.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar, cast

Monomial: TypeAlias = tuple[str, ...]
Terms: TypeAlias = dict[Monomial, int]
F = TypeVar("F", bound=Callable[..., Any])

_SYMBOL = re.compile(r"s\d+")
_LONGEST_SOURCE = 4000


def _remembered(function: F) -> F:
    """A graph has thousands of sizes, but only dozens of different ones."""
    return cast(F, lru_cache(maxsize=4096, typed=True)(function))


class Unknown(Exception):
    """What was asked cannot be known before the graph runs."""


class Expr:
    """A size that is not a constant. Arithmetic gives a plain int whenever the symbols cancel."""

    __slots__ = ("source", "symbols", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.source = "+".join(
            "*".join(monomial if factor == 1 and monomial else (str(factor), *monomial))
            for monomial, factor in sorted(terms.items(), reverse=True)
        )
        if len(self.source) > _LONGEST_SOURCE:
            raise Unknown
        self.symbols = frozenset(_SYMBOL.findall(self.source))

    def __repr__(self) -> str:
        return self.source

    def __hash__(self) -> int:
        return hash(self.source)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.source == other.source

    @_remembered
    def __add__(self, other: "Dim") -> "Dim":
        total = dict(self.terms)
        for monomial, factor in _terms(other).items():
            total[monomial] = total.get(monomial, 0) + factor
        return _normal(total)

    @_remembered
    def __mul__(self, other: "Dim") -> "Dim":
        if other == 1:
            return self
        product: Terms = {}
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                monomial = tuple(sorted(left + right))
                product[monomial] = product.get(monomial, 0) + a * b
        return _normal(product)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Dim":
        return self * -1

    @_remembered
    def __sub__(self, other: "Dim") -> "Dim":
        return self + -other

    def __rsub__(self, other: "Dim") -> "Dim":
        return -self + other

    def __floordiv__(self, other: "Dim") -> "Dim":
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: "Dim") -> "Dim":
        return _floor_divide(other, self)

    def __mod__(self, other: "Dim") -> "Dim":
        return self - self // other * other

    def __rmod__(self, other: "Dim") -> "Dim":
        return other - other // self * self

    def _undecided(self, other: object = None) -> bool:
        raise Unknown

    # Code written for plain ints gives up, rather than guesses, when it meets a symbol.
    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __index__ = __int__ = __float__ = _undecided


Dim: TypeAlias = int | Expr


def symbol(number: int) -> Expr:
    return Expr({(f"s{number}",): 1})


def is_symbol(dim: Dim) -> bool:
    return isinstance(dim, Expr) and _SYMBOL.fullmatch(dim.source) is not None


def symbols_in(dims: Iterable[Dim]) -> set[str]:
    return {name for dim in dims if isinstance(dim, Expr) for name in dim.symbols}


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def ceil_div(dim: Dim, divisor: Dim) -> Dim:
    return (dim + divisor - 1) // divisor


@_remembered
def lower_bound(dim: Dim, least_symbol: int = 1) -> float:
    """A value that `dim` never goes below while every symbol is at least `least_symbol` (0 or 1)."""
    bound = 0
    for monomial, factor in _terms(dim).items():
        if monomial and factor < 0:
            return -math.inf
        if not monomial or (least_symbol and not any("/" in atom for atom in monomial)):
            bound += factor
    return bound


def evaluator(dims: Sequence[Dim]) -> Callable[[Mapping[str, int]], tuple[int, ...]]:
    """Compile `dims` into one function of the symbols' values."""
    return _compiled("".join(f"{dim}," for dim in dims))


@_remembered
def _compiled(expressions: str) -> Callable[[Mapping[str, int]], tuple[int, ...]]:
    source = _SYMBOL.sub(r"v['\g<0>']", expressions)
    return eval(f"lambda v: ({source})", {"__builtins__": {}})


@_remembered
def estimate(dim: Dim, size: int = 1000) -> int:
    """The value of `dim` if every symbol were `size`. For ordering and tuning, never for correctness."""
    return dim if isinstance(dim, int) else eval(_SYMBOL.sub(str(size), dim.source), {"__builtins__": {}})


@_remembered
def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """Polynomial long division; None if it leaves a remainder."""
    if divisor == 0:
        return None
    lead, lead_factor = _leading(divisor)
    quotient: Dim = 0
    while dividend != 0:
        monomial, factor = _leading(dividend)
        rest = list(monomial)
        if factor % lead_factor or any(monomial.count(atom) < lead.count(atom) for atom in lead):
            return None
        for atom in lead:
            rest.remove(atom)
        term = _normal({tuple(rest): factor // lead_factor})
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def _leading(dim: Dim) -> tuple[Monomial, int]:
    return max(_terms(dim).items(), key=lambda term: (len(term[0]), term[0][::-1]))


def _floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    if (quotient := exact_quotient(dividend, divisor)) is not None:
        return quotient
    if isinstance(divisor, Expr):
        if lower_bound(dividend, 0) < 0 or lower_bound(divisor) < 1:
            raise Unknown
        return Expr({(f"(({dividend})//({divisor}))",): 1})
    if divisor == 0:
        raise Unknown
    if divisor < 0:
        return _floor_divide(-dividend, -divisor)
    whole = _normal({monomial: factor // divisor for monomial, factor in _terms(dividend).items()})
    rest = dividend - whole * divisor
    if isinstance(rest, int):
        return whole
    common = math.gcd(divisor, *(factor for monomial, factor in rest.terms.items() if monomial))
    rest = _normal({monomial: factor // common for monomial, factor in rest.terms.items()})
    return whole + _quotient(rest, divisor // common)


class _Quotient(str):
    """The atom of a floor division by a constant."""

    dividend: Dim
    divisor: int


def _quotient(dividend: Dim, divisor: int) -> Dim:
    """(a // m + c) // n is (a + c * m) // (m * n), so strided layers and an exporter's formula for them agree."""
    terms = dict(_terms(dividend))
    offset = terms.pop((), 0)
    match list(terms.items()):
        case [((_Quotient() as inner,), 1)]:
            return _floor_divide(inner.dividend + offset * inner.divisor, inner.divisor * divisor)
    atom = _Quotient(f"(({dividend})//{divisor})")
    atom.dividend, atom.divisor = dividend, divisor
    return Expr({(atom,): 1})


def _terms(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Expr) else {(): int(dim)}


def _normal(terms: Terms) -> Dim:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return Expr(terms) if any(terms) else terms.get((), 0)
