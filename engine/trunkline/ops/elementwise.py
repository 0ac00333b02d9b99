"""Elementwise arithmetic, comparisons and logic: the primitives that activations lower to."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from trunkline.graph import Dim, Node, Type, Unknown, Value
from trunkline.graph.facts import ShapeError
from trunkline.ops import limits, rules
from trunkline.ops.builder import Builder
from trunkline.ops.registry import ShapeRule, lowering, op
from trunkline.ops.rules import BOOL, at_least, decide_at_least, widened

Array = np.ndarray


def _elementwise(name: str, shape: ShapeRule, on_sizes: Callable[..., Any] | None = None) -> Callable[[Any], Any]:
    return op(name, shape=shape, content=on_sizes and rules.each_element(on_sizes), axes=rules.elementwise_axes)


def _check_broadcast(dtype: np.dtype, *operands: Array) -> None:
    """A column and a row can ask for their whole outer product."""
    bound = dtype.itemsize
    for operand in operands:
        bound *= operand.size
    if bound > limits.MAX_TENSOR_BYTES:
        limits.check_tensor(np.broadcast_shapes(*(operand.shape for operand in operands)), dtype)


def _checked(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    def compute(a: Array, b: Array) -> Array:
        _check_broadcast(rules.common_dtype((a, b)), a, b)
        return function(a, b)

    return compute


def _in_own_dtype(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(widened(x)).astype(x.dtype, copy=False)


def _require_numbers(node: Node) -> None:
    for value in node.operands:
        if value.dtype.kind in "bO":
            raise ShapeError(f"operands must be numbers, not {'bool' if value.dtype == BOOL else 'strings'}")


def _numeric_type(node: Node) -> Type:
    _require_numbers(node)
    return rules.elementwise_type(node)


def _logical_type(node: Node) -> Type:
    if node.input(0).dtype != bool:
        raise ShapeError(f"operands must be bool, not {node.input(0).dtype}")
    return rules.elementwise_type(node)


def _erf(x: Array) -> Array:
    from scipy.special import erf  # slow to import, and generated kernels have their own

    return erf(x)


def _check_divisor(b: Array) -> None:
    if not b.all():
        raise ValueError("integer division by zero")


def _divide(a: Array, b: Array) -> Array:
    if a.dtype.kind not in "iu":
        return np.divide(a, b)
    _check_divisor(b)
    has_signs = a.min(initial=0) < 0 or b.min(initial=0) < 0
    return (a - np.fmod(a, b) if has_signs else a) // b  # towards zero


def _divide_sizes(a: Dim, b: Dim) -> Dim:
    if not (at_least(a, 0) and at_least(b, 1)):
        raise Unknown
    return a // b


def _equal_sizes(a: Dim, b: Dim) -> bool:
    if isinstance(a - b, int):
        return a == b
    size, other = (b, a) if isinstance(a, int) else (a, b)
    if isinstance(other, int) and other < 0 and at_least(size, 0):
        return False  # how exporters look for the -1 in a shape
    if decide_at_least(size, other + 1) or not decide_at_least(size, other):
        return False
    raise Unknown


def _select_size(condition: bool, a: Dim, b: Dim) -> Dim:
    return a if condition else b


_UNARY: dict[str, Callable[[Array], Array]] = {
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Erf": _erf,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
    "Sign": np.sign,
    "Sin": np.sin,
    "Cos": np.cos,
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Tanh": np.tanh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "BitwiseNot": np.invert,
}
# Name: the function over arrays, the shape rule, and the function over symbolic sizes.
_BINARY: dict[str, tuple[Callable[[Array, Array], Array], ShapeRule, Callable[[Any, Any], Any] | None]] = {
    "Add": (np.add, _numeric_type, operator.add),
    "Sub": (np.subtract, _numeric_type, operator.sub),
    "Mul": (np.multiply, _numeric_type, operator.mul),
    "Div": (_divide, _numeric_type, _divide_sizes),
    "Equal": (np.equal, rules.predicate_type, _equal_sizes),
    "Less": (np.less, rules.predicate_type, lambda a, b: not decide_at_least(a, b)),
    "LessOrEqual": (np.less_equal, rules.predicate_type, lambda a, b: decide_at_least(b, a)),
    "Greater": (np.greater, rules.predicate_type, lambda a, b: not decide_at_least(b, a)),
    "GreaterOrEqual": (np.greater_equal, rules.predicate_type, decide_at_least),
    "And": (np.logical_and, _logical_type, operator.and_),
    "Or": (np.logical_or, _logical_type, operator.or_),
    "Xor": (np.logical_xor, _logical_type, operator.xor),
    "BitwiseAnd": (np.bitwise_and, _numeric_type, None),
    "BitwiseOr": (np.bitwise_or, _numeric_type, None),
    "BitwiseXor": (np.bitwise_xor, _numeric_type, None),
}

for _name, _function in _UNARY.items():
    _elementwise(_name, _numeric_type)(_in_own_dtype(_function))
for _name, (_binary, _shape, _on_sizes) in _BINARY.items():
    _elementwise(_name, _shape, _on_sizes)(_checked(_binary))


@_elementwise("Neg", _numeric_type, operator.neg)
def negative(x: Array) -> Array:
    return np.negative(x)


@_elementwise("Abs", _numeric_type, lambda size: size if decide_at_least(size, 0) else -size)
def absolute(x: Array) -> Array:
    return np.abs(x)


@_elementwise("Not", _logical_type, operator.not_)
def logical_not(x: Array) -> Array:
    return np.logical_not(x)


@_elementwise("IsNaN", rules.predicate_type)
def is_nan(x: Array) -> Array:
    return np.isnan(x)


@_elementwise("IsInf", rules.predicate_type)
def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    x = widened(x)
    return ((x == np.inf) & bool(detect_positive)) | ((x == -np.inf) & bool(detect_negative))


def _larger(a: Dim, b: Dim) -> Dim:
    try:
        return a if decide_at_least(a, b) else b
    except Unknown:
        return b if decide_at_least(b, a) else a


@_elementwise("Max", _numeric_type, lambda *sizes: functools.reduce(_larger, sizes))
def maximum(first: Array, *others: Array) -> Array:
    return functools.reduce(_checked(np.maximum), others, first)


@_elementwise("Min", _numeric_type, lambda *sizes: functools.reduce(lambda a, b: a + b - _larger(a, b), sizes))
def minimum(first: Array, *others: Array) -> Array:
    return functools.reduce(_checked(np.minimum), others, first)


@_elementwise("Mod", _numeric_type, lambda a, b: a - _divide_sizes(a, b) * b)
def mod(a: Array, b: Array, *, fmod: int = 0) -> Array:
    if a.dtype.kind in "iu":
        _check_divisor(b)
    return _checked(np.fmod if fmod else np.mod)(widened(a), widened(b)).astype(a.dtype, copy=False)


@_elementwise("BitShift", _numeric_type)
def bit_shift(x: Array, amount: Array, *, direction: str) -> Array:
    if direction not in ("LEFT", "RIGHT"):
        raise ValueError(f"direction {direction!r} is neither LEFT nor RIGHT")
    return _checked(np.left_shift if direction == "LEFT" else np.right_shift)(x, amount)


def _power_type(node: Node) -> Type:
    _require_numbers(node)
    return Type(node.input(0).dtype, rules.broadcast_shape(node))


@_elementwise("Pow", _power_type)
def power(base: Array, exponent: Array) -> Array:
    """The one elementwise operator whose operands may differ in type."""
    _check_broadcast(base.dtype, base, exponent)
    if base.dtype.kind in "iu" and exponent.dtype.kind in "iu":
        whole = np.power(base, np.abs(exponent).astype(np.uint64), dtype=np.uint64, casting="unsafe").astype(base.dtype)
        return np.where((exponent < 0) & (np.abs(base) != 1), np.zeros_like(whole), whole)
    return np.power(widened(base), widened(exponent)).astype(base.dtype, copy=False)


def _where_type(node: Node) -> Type:
    if node.input(0).dtype != BOOL:
        raise ShapeError(f"the condition must be bool, not {node.input(0).dtype}")
    return Type(rules.common_dtype([node.input(1), node.input(2)]), rules.broadcast_shape(node))


@_elementwise("Where", _where_type, _select_size)
def where(condition: Array, a: Array, b: Array) -> Array:
    _check_broadcast(rules.common_dtype((a, b)), condition, a, b)
    return np.where(condition, a, b)


@lowering("Reciprocal")
def reciprocal(b: Builder, x: Value) -> Value:
    return b.op("Div", 1.0, x)


@lowering("Sum")
def total(b: Builder, first: Value, *others: Value) -> Value:
    return functools.reduce(functools.partial(b.op, "Add"), others, first)


@lowering("Mean")
def mean(b: Builder, *terms: Value) -> Value:
    return b.op("Div", total(b, *terms), float(len(terms)))
