"""A small typed language over LLVM, in which a kernel reads like its algorithm."""

from trunkline.providers.cpu.jit.compiler import load
from trunkline.providers.cpu.jit.function import Function, Variable
from trunkline.providers.cpu.jit.target import Target, current_target
from trunkline.providers.cpu.jit.values import BOOL, F32, F64, I32, I64, U8, Pointer, Scalar, Val

__all__ = [
    "BOOL",
    "F32",
    "F64",
    "I32",
    "I64",
    "U8",
    "Function",
    "Pointer",
    "Scalar",
    "Target",
    "Val",
    "Variable",
    "current_target",
    "load",
]
