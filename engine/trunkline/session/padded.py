"""Runs of rows that were padded only to be merged, so that nobody reads the outputs at the padding.

The engine packs only tokens that no output depends on, and an output with a token axis depends on them all. Here such
outputs are set to zero beyond each row's length, which frees the engine to drop those tokens.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from trunkline.graph import Graph, Node, Value
from trunkline.graph.ir import constant, placeholder
from trunkline.graph.model import Port
from trunkline.session.batching import Feed
from trunkline.session.options import RunOptions
from trunkline.session.session import InferenceSession
from trunkline.weights import intern

_READ = "\0read"


class PaddedRuns:
    def __init__(self, session: InferenceSession) -> None:
        self._session = session

    def run(self, outputs: Sequence[str], feed: Feed, lengths: np.ndarray, options: RunOptions | None) -> list[Any]:
        """`outputs` have a `Padding` that is free, and `lengths` gives each row's length before it was padded."""
        read = np.arange(lengths.max()) < lengths[:, None]
        return self._derived.run(outputs, {**feed, _READ: read[:, :, None]}, options)

    @cached_property
    def _derived(self) -> InferenceSession:
        """Made on first use. Its weights and kernels are the session's own, found again by content."""
        session, model = self._session, self._session.model
        paddings = {port: session.batching([port.name]).padding for port in model.outputs}
        free = {port: padding for port, padding in paddings.items() if padding and padding.free}
        mask = next(port for port in model.inputs for padding in free.values() if port.name == padding.mask)
        assert mask.dims is not None
        read, values = placeholder(_READ), dict(zip(model.outputs, model.graph.outputs))
        outputs = [
            _zero_unless(read, values[port]) if padding.outputs else values[port] for port, padding in free.items()
        ]
        derived = replace(
            model,
            graph=Graph([*model.graph.inputs, read], outputs),
            inputs=(*model.inputs, Port(_READ, "tensor(bool)", np.dtype(bool), (*mask.dims, 1))),
            outputs=tuple(free),
        )
        providers = session.get_provider_options()
        return InferenceSession(derived, session.get_session_options(), list(providers), list(providers.values()))


def _zero_unless(read: Value, value: Value) -> Value:
    zero = Node("CastLike", (constant(intern(np.zeros((), np.float32))), value)).output
    return Node("Where", (read, value, zero)).output
