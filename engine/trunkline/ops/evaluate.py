"""Calls an operator's function on real values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trunkline.errors import InvalidArgument, ResourceExhausted, TrunklineError
from trunkline.graph import OPAQUE, Node
from trunkline.ops.registry import Definition

_FINISHED = (np.ndarray, list)


def evaluate(node: Node, definition: Definition, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
    try:
        result = (definition.function if node.types[0] is OPAQUE else definition.quietly)(*inputs, **keywords)
    except TrunklineError:
        raise
    except MemoryError as error:
        raise ResourceExhausted(f"{node}: {error}") from None
    except (ValueError, LookupError, TypeError, ArithmeticError, AttributeError) as error:
        raise InvalidArgument(f"{node}: {error}") from error
    if type(result) in _FINISHED and len(node.types) == 1:
        return [result]
    results = result[: len(node.types)] if isinstance(result, tuple) else (result,)
    if len(results) < len(node.types):
        raise InvalidArgument(f"{node} names {len(node.types)} outputs, but the operator has {len(results)}")
    # NumPy turns a result of rank 0 into a scalar.
    return [
        np.asarray(r, object if isinstance(r, str) else None) if isinstance(r, np.generic | str) else r for r in results
    ]
