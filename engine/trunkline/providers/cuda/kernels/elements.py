"""Evaluates a fused expression on tiles."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce

from trunkline.passes.fusion import TRANSCENDENTAL
from trunkline.providers.cuda.kernel import BOOL, F32, Index, Kernel, is_float, number, type_name, working
from trunkline.providers.strided import View
from trunkline.providers.terms import Term

_BINARY = {
    "Add": "{} + {}",
    "And": "{} & {}",
    "Div": "{} / {}",
    "Equal": "{} == {}",
    "Greater": "{} > {}",
    "GreaterOrEqual": "{} >= {}",
    "Less": "{} < {}",
    "LessOrEqual": "{} <= {}",
    "Max": "maximum({}, {})",
    "Min": "minimum({}, {})",
    "Mul": "{} * {}",
    "Or": "{} | {}",
    "Sub": "{} - {}",
    "Xor": "{} ^ {}",
}
FLOATING = {
    **{name: f"libdevice.{name.lower()}({{}})" for name in TRANSCENDENTAL - {"Pow"}},
    "Ceil": "tl.ceil({})",
    "Floor": "tl.floor({})",
    "IsNaN": "{0} != {0}",
    "Round": "libdevice.rint({})",
    "Sigmoid": "1 / (1 + libdevice.exp(-{}))",
    "Sqrt": "libdevice.sqrt_rn({})",
}
_OTHERS = {**FLOATING, "Abs": "tl.abs({})", "Not": "{} == 0", "Where": "tl.where({}, {}, {})"}
# A minimax fit of log2(erfc(x)) / x on [0, 4], which gives erf to within 6e-7 absolutely.
_LOG_ERFC = (-1.62788901, -0.91850933, -0.148665722, 0.0295901279, -0.00294418304)


def evaluate(
    k: Kernel, result: Term, known: Mapping[Term, str], load: Callable[[Term], str], *, coarse: bool = False
) -> dict[Term, str]:
    """`known`, with `result` and all that it needs. `coarse` suits a result that the precision option will narrow."""
    values = dict(known)
    for term in result.walk(known):
        if term.op == "Number":
            values[term] = k.let(number(term.number, working(term.dtype)))
        elif term.op == "Size":
            values[term] = k.let(f"tl.full([], {k.size(term.number)}, {type_name(working(term.dtype))})")
        elif not term.args:
            values[term] = load(term)
        else:
            args = [values[arg] for arg in term.args]
            values[term] = k.let((coarse and _coarse(k, term, args)) or _precise(term, args))
    return values


def finish(k: Kernel, epilogue: Term, anchor: str, out: View, indices: Sequence[Index]) -> None:
    """Applies a group's elementwise operators to the tile that its anchor has just made, and stores the result."""
    values = evaluate(
        k,
        epilogue,
        {},
        lambda term: k.load(term.view, indices) if term.view else anchor,
        coarse=out.dtype != epilogue.dtype,
    )
    k.store(out, indices, values[epilogue])


def _precise(term: Term, args: list[str]) -> str:
    dtype, x = working(term.dtype), args[0]
    if term.op == "Cast":
        return f"{x} != 0" if dtype == BOOL else f"tl.cast(tl.cast({x}, {type_name(term.dtype)}), {type_name(dtype)})"
    if term.op == "Neg":
        return f"{x} * -1.0" if is_float(dtype) else f"-{x}"  # 0 - x would lose the sign of a zero
    if term.op == "Sign":
        rest = x if dtype.kind == "u" else f"tl.where({x} < 0, {number(-1, dtype)}, {x})"
        return f"tl.where({x} > 0, {number(1, dtype)}, {rest})"
    if term.op == "Div" and dtype == F32:
        return f"tl.div_rn({x}, {args[1]})"  # the plain quotient is approximate, which Floor would magnify
    if term.op in _BINARY:
        return reduce(_BINARY[term.op].format, args)
    return _OTHERS[term.op].format(*args)


def _coarse(k: Kernel, term: Term, args: list[str]) -> str | None:
    """In a product's epilogue these would otherwise cost about as much as the product."""
    if working(term.dtype) != F32:
        return None
    if term.op == "Div" and term.args[1].op == "Number" and 1e-30 < abs(term.args[1].number) < 1e30:
        return f"{args[0]} * {1 / term.args[1].number!r}"
    if term.op == "Erf":
        size = k.let(f"tl.abs({args[0]})")
        power = reduce(
            lambda total, factor: f"({total} + {factor}) * {size}", _LOG_ERFC[-2::-1], f"{_LOG_ERFC[-1]} * {size}"
        )
        tail = k.let(f"tl.exp2({power})")
        return f"tl.where({args[0]} < 0, {tail} - 1, 1 - {tail})"
    return None
