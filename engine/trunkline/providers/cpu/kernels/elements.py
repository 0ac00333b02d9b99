"""Evaluates a fused expression on vectors."""

import operator
from collections.abc import Callable, Mapping
from functools import reduce

import numpy as np

from trunkline.passes.fusion import TRANSCENDENTAL
from trunkline.providers.cpu.jit import F32, I32, Val, bfloat16
from trunkline.providers.cpu.jit.integers import nearest_integer
from trunkline.providers.cpu.jit.library import from_library
from trunkline.providers.cpu.kernel import Kernel
from trunkline.providers.cpu.kernels import functions
from trunkline.providers.cpu.kernels.tables import looked_up
from trunkline.providers.terms import Term


def _keeping_nan(pick: Callable[[Val, Val], Val]) -> Callable[..., Val]:
    def pair(a: Val, b: Val) -> Val:
        if a.known is not None:
            a, b = b, a
        could_be_nan = b.dtype.kind == "f" and (b.known is None or b.known != b.known)
        return b.differs(b).select(b, pick(a, b)) if could_be_nan else pick(a, b)

    return lambda *values: reduce(pair, values)


def _by_type(name: str) -> Callable[..., Val]:
    def compute(*args: Val) -> Val:
        own = (_OF_FLOAT32 if args[0].dtype == F32 else _OF_FLOAT64).get(name)
        return own(*args) if own else from_library(name.lower(), *args)

    return compute


_OF_FLOAT32: dict[str, Callable[..., Val]] = {
    "Atan": functions.atan,
    "Cos": functions.cos,
    "Erf": functions.erf,
    "Exp": functions.exp,
    "Expm1": functions.expm1,
    "Log": functions.log,
    "Log1p": functions.log1p,
    "Pow": functions.power,
    "Sigmoid": functions.sigmoid,
    "Sin": functions.sin,
    "Tanh": functions.tanh,
}
_OF_FLOAT64: dict[str, Callable[..., Val]] = {
    "Exp": functions.wide_exp,
    "Sigmoid": lambda x: 1.0 / (functions.wide_exp(-x) + 1.0),
    "Tanh": functions.wide_tanh,
}
LONG_FUNCTIONS = TRANSCENDENTAL | {"Lookup"}
_LEAST_NORMAL_LOG = -87.3

FLOATING: dict[str, Callable[..., Val]] = {
    **{name: _by_type(name) for name in TRANSCENDENTAL},
    "Ceil": lambda x: x.apply("ceil"),
    "Div": operator.truediv,
    "Floor": lambda x: x.apply("floor"),
    "IsNaN": lambda x: x.differs(x),
    "Round": lambda x: x.apply("roundeven"),
    "Sqrt": lambda x: x.apply("sqrt"),
}

OPERATIONS: dict[str, Callable[..., Val]] = {
    **FLOATING,
    "Abs": abs,
    "Add": operator.add,
    "And": operator.and_,
    "BFloat16": bfloat16.rounded,
    "Equal": Val.equals,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Max": _keeping_nan(Val.at_least),
    "Min": _keeping_nan(Val.at_most),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": operator.invert,
    "Or": operator.or_,
    "Sign": lambda x: (x > 0).select(1, (x < 0).select(-1 if x.dtype.kind != "u" else x, x)),
    "Sub": operator.sub,
    "Where": Val.select,
    "Xor": operator.xor,
}


def evaluate(k: Kernel, result: Term, known: Mapping[Term, Val]) -> dict[Term, Val]:
    """`known`, with `result` and all that it needs. The operands and the anchor must be among the known."""
    values = dict(known)
    for term in result.walk(known):
        args = [values[arg] for arg in term.args]
        if term.op == "Number":
            values[term] = k.const(term.number, term.dtype)
        elif term.op == "Size":
            values[term] = k.size(term.number).to(term.dtype)
        elif term.op == "Cast" and term.args[0].op == "Round" and term.dtype == I32 and term.args[0].args[0] in values:
            values[term] = nearest_integer(k.target, values[term.args[0].args[0]])
        elif term.op == "Erf" and term.dtype == F32 and (factors := _scaled(term.args[0], values)):
            values[term] = functions.erf(factors[0] * factors[1])
        elif term.op == "Exp" and term.dtype == F32 and _is_below_peak(term.args[0]):
            values[term] = functions.exp_of_nonpositive(args[0], _LEAST_NORMAL_LOG)
        elif term.op == "Lookup":
            values[term] = looked_up(k, np.frombuffer(term.number, np.uint8), args[0]).to(term.dtype)
        elif term.op == "Cast":
            values[term] = args[0].to(term.dtype)
        else:
            values[term] = OPERATIONS[term.op](*args)
    return values


def _scaled(term: Term, values: Mapping[Term, Val]) -> tuple[Val, float] | None:
    """GELU's division as a product, whose last bit matters less than the error of the function that follows."""
    if term.op != "Div" or term.args[1].op != "Number" or term.args[0] not in values:
        return None
    return (values[term.args[0]], 1 / divisor) if 1 <= (divisor := term.args[1].number) <= 2 else None


def _is_below_peak(term: Term) -> bool:
    return term.op == "Sub" and term.args[1].op == "ReduceMax" and term.args[1].args[0] is term.args[0]


def cost(result: Term) -> int:
    """About the cycles for one vector."""
    return sum(8 if term.op in LONG_FUNCTIONS else 2 if term.op == "Load" else 1 for term in result.walk())


def fold(vector: Val, combine: Callable[[Val, Val], Val]) -> Val:
    """Combines all the lanes into one."""
    if vector.lanes == 1:
        return vector
    half = vector.lanes // 2
    folded = fold(combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half))), combine)
    return combine(folded, vector.lane(2 * half)) if vector.lanes % 2 else folded
