"""The C library's functions, for what is too rare to deserve vector code."""

from collections.abc import Callable
from typing import cast

from trunkline.providers.cpu.jit.function import Function
from trunkline.providers.cpu.jit.values import F32, Val, llvm_type


def from_library(name: str, *operands: Val) -> Val:
    """Calls `name`, or its float32 twin, for each lane."""
    f, dtype, lanes = cast(Function, operands[0].out), operands[0].dtype, max(each.lanes for each in operands)
    arrays = [f.array(dtype, lanes) for _ in operands]
    for array, operand in zip(arrays, operands):
        array.store(operand.splat(lanes))
    with f.loop(0, lanes) as lane:
        result = f.intrinsic(name + "f" * (dtype == F32), llvm_type(dtype), *(str(array[lane]) for array in arrays))
        arrays[0][lane] = Val(f, dtype, 1, result)
    return arrays[0].load(lanes)


def with_exceptions(usual: Val, exceptional: Val, otherwise: Callable[[], Val]) -> Val:
    """Like `select`, but `otherwise` is only computed if some lane needs it."""
    f = cast(Function, usual.out)
    result = f.variable(usual)
    with f.when(exceptional.any()):
        result.value = exceptional.select(otherwise(), usual)
    return result.value
