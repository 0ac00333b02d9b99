"""ONNX Runtime's `com.microsoft` operators, lowered onto the standard ones."""

import inspect
from collections.abc import Callable
from typing import Any

from trunkline.graph import Value
from trunkline.ops.builder import Builder
from trunkline.ops.contrib.schemas import schemas
from trunkline.ops.registry import F, lowering

DOMAIN = "com.microsoft"


def contrib(name: str) -> Callable[[F], F]:
    """Declare a lowering whose nodes are first checked against the operator's schema."""

    def register(function: F) -> F:
        counts_outputs = "outputs" in inspect.signature(function).parameters

        @lowering(name, domain=DOMAIN)
        def checked(b: Builder, *inputs: Value | None, outputs: int, **attrs: Any) -> Any:
            schemas()[name].check(inputs, attrs)
            return function(b, *inputs, **attrs, **({"outputs": outputs} if counts_outputs else {}))

        return function

    return register
