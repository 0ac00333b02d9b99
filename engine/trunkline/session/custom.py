"""Operators that users write as Python functions. A model file can only use code that was registered beforehand."""

import functools
import importlib.metadata
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from trunkline.errors import Fail, InvalidArgument, TrunklineError
from trunkline.graph import Dim, Node, Type
from trunkline.ops import registry
from trunkline.session.values import as_dtype, as_tensor

ENTRY_POINTS = "trunkline.operators"
_RESERVED_DOMAINS = ("ai.onnx", "com.microsoft", registry.INTERNAL)
_log = logging.getLogger("trunkline")

F = TypeVar("F", bound=Callable[..., Any])


class TensorType(NamedTuple):
    dtype: Any
    shape: tuple[Dim, ...]
    """A size that varies between runs is a symbol, which supports `+`, `-`, `*` and `//`."""


TypeRule: TypeAlias = Callable[..., TensorType | Sequence[TensorType]]


def custom_operator(
    domain: str, name: str, *, types: TypeRule | None = None, rowwise: bool = False, pure: bool = False
) -> Callable[[F], F]:
    """Registers a function of arrays, with attributes as keyword-only parameters. Several outputs make a tuple.

    `types` is called like the function, with a `TensorType` for each array. `rowwise` promises that row `i` of each
    output depends only on row `i` of the inputs that are not constant, which lets a server batch requests. `pure`,
    which it implies, promises equal outputs for equal inputs, so that calls may be merged, or made once at load.
    """
    if not domain or any(f"{domain}.".startswith(f"{reserved}.") for reserved in _RESERVED_DOMAINS):
        raise InvalidArgument(f"domain {domain!r} is reserved; custom operators need a domain of their own")
    if rowwise and types is None:
        raise InvalidArgument("a rowwise operator needs `types`")
    shape = functools.partial(_output_types, types) if types else None
    declare = registry.op(name, domain=domain, shape=shape, axes=_rows_apart if rowwise else None, pure=pure or rowwise)

    def register(function: F) -> F:
        try:
            declare(_guarded(function, f"{domain}.{name}"))
        except ValueError:
            raise InvalidArgument(f"operator {domain}.{name} is already registered") from None
        return function

    return register


@functools.cache
def load_installed() -> list[str]:
    """Imports every installed package's operators, whatever the model asks for. Returns the ones that failed."""
    failed = []
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        try:
            entry.load()
        except Exception:
            _log.exception("cannot load the custom operators of entry point %r", entry.name)
            failed.append(entry.name)
    return failed


def _guarded(function: Callable[..., Any], kind: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*inputs: Any, **attrs: Any) -> Any:
        try:
            result = function(*map(_read_only, inputs), **attrs)
        except (TrunklineError, ValueError, MemoryError):
            raise
        except Exception as error:
            # The text may hold the host's secrets, and errors reach a server's clients.
            raise Fail(f"custom operator {kind} raised {type(error).__name__}") from error
        results = result if isinstance(result, tuple) else (result,)
        return tuple(_read_only(np.asarray(r) if np.isscalar(r) else r) for r in results)

    return call


def _read_only(value: Any) -> Any:
    """Other nodes read the same inputs. The function may keep its results, so a caller must be given copies."""
    if isinstance(value, list):
        return list(map(_read_only, value))
    if not isinstance(value, np.ndarray):
        return value
    view = as_tensor(value).view()
    view.flags.writeable = False
    return view


def _output_types(rule: TypeRule, node: Node) -> list[Type]:
    result = rule(*(value and TensorType(value.dtype, value.shape) for value in node.inputs), **node.attrs)
    results: Sequence[Any] = [result] if isinstance(result, TensorType) else result
    return [Type(as_dtype(dtype), tuple(shape)) for dtype, shape in results]


def _rows_apart(node: Node) -> list[registry.AxisMap | None]:
    return [
        value and tuple(0 if axis == 0 and not value.weight else None for axis in range(value.rank))
        for value in node.inputs
    ]
