"""ONNX Runtime's `com.microsoft` operators, lowered onto the standard ones."""

from functools import partial

from trunkline.ops.registry import lowering

DOMAIN = "com.microsoft"
contrib = partial(lowering, domain=DOMAIN)
