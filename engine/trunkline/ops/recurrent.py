"""LSTM, GRU and RNN.

Each is lowered to one matrix product for the inputs of all steps, and a `Steps` operator for what is truly sequential.
The `Steps` operators keep the batch on axis 1 of everything:

    gates    [length, batch, directions, gates * hidden]: the inputs' product plus the biases, in ONNX's gate order
    r        [directions, hidden, gates * hidden]
    lengths  [batch], optional
    states   [directions, batch, hidden], optional: h, and for LSTM also c
    outputs  [length, batch, directions, hidden], then the last states
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from trunkline.graph import Dim, Node, Type, Unknown, Value, facts
from trunkline.ops.builder import Builder
from trunkline.ops.quantize import dynamic_quantize_linear, matmul_integer
from trunkline.ops.registry import INTERNAL, AxisMap, lowering, op
from trunkline.ops.widening import widen

States: TypeAlias = tuple[np.ndarray, ...]
Cell: TypeAlias = Callable[[int, np.ndarray, States], States]
"""From a direction, one step's gates and the states, to the next states."""

# Each with the defaults of the parameters that it takes.
_FUNCTIONS: dict[str, tuple[Callable[..., np.ndarray], tuple[float, ...]]] = {
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), ()),
    "tanh": (np.tanh, ()),
    "relu": (lambda x: np.maximum(x, 0), ()),
    "softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "softplus": (lambda x: np.logaddexp(x, 0), ()),
    "leakyrelu": (lambda x, alpha: np.where(x < 0, alpha * x, x), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: np.where(x > alpha, x, 0), (1.0,)),
    "elu": (lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x), (1.0,)),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
}
_DEFAULT_FUNCTIONS = {"LSTM": ("sigmoid", "tanh", "tanh"), "GRU": ("sigmoid", "tanh"), "RNN": ("tanh",)}
_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


class Activation(NamedTuple):
    name: str
    parameters: tuple[float, ...] = ()

    def __call__(self, x: np.ndarray, clip: float | None = None) -> np.ndarray:
        return _FUNCTIONS[self.name][0](x if clip is None else np.clip(x, -clip, clip), *self.parameters)


Activations: TypeAlias = tuple[tuple[Activation, ...], ...]


def _require_shape(value: Value | None, shape: Sequence[Dim], name: str, dtype: np.dtype | None = None) -> None:
    if value and (value.rank != len(shape) or (dtype is not None and value.dtype != dtype)):
        raise ValueError(f"{name} must have shape {list(shape)} and the type that the input calls for")
    for size, needed in zip(value.shape if value else (), shape):
        facts.require_equal(size, needed, f"{name} has the wrong shape")


def _steps_types(node: Node) -> list[Type]:
    gates, r, directions = node.input(0), node.input(1), len(node.attrs["backwards"])
    (length, batch, *_), hidden = gates.shape, r.shape[1]
    width = hidden * {"LSTMSteps": 4, "GRUSteps": 3, "RNNSteps": 1}[node.op]
    _require_shape(gates, (length, batch, directions, width), "the product of X and W")
    _require_shape(r, (directions, hidden, width), "R", None if node.optional(6) else gates.dtype)
    _require_shape(node.optional(2), (batch,), "sequence_lens", np.dtype(np.int32))
    _require_shape(node.optional(3), (directions, batch, hidden), "initial_h", gates.dtype)
    if node.op == "LSTMSteps":
        _require_shape(node.optional(4), (directions, batch, hidden), "initial_c", gates.dtype)
        _require_shape(node.optional(5), (directions, 3 * hidden), "P", gates.dtype)
    else:
        _require_shape(node.optional(4), (directions, hidden), "B", gates.dtype)
    state = Type(gates.dtype, (directions, batch, hidden))
    return [Type(gates.dtype, (length, batch, directions, hidden)), state, state]


def _steps_axes(node: Node) -> list[AxisMap | None]:
    if node.optional(6):
        raise Unknown  # each step's state is quantised with one scale for the whole batch
    batch_axes = {0: 1, 2: 0, 3: 1} | ({4: 1} if node.op == "LSTMSteps" else {})
    return [
        value and tuple(1 if axis == batch_axes.get(position) else None for axis in range(value.rank))
        for position, value in enumerate(node.inputs)
    ]


def _unroll(
    cell: Cell,
    gates: np.ndarray,
    hidden: int,
    lengths: np.ndarray | None,
    initial: Sequence[np.ndarray | None],
    backwards: Sequence[bool],
) -> tuple[np.ndarray, ...]:
    length, batch, directions, _ = gates.shape
    ends = np.full(batch, length, like=gates) if lengths is None else lengths
    if ((ends < 0) | (ends > length)).any():
        raise ValueError(f"sequence_lens must lie between 0 and {length}")
    y = np.zeros((length, batch, directions, hidden), gates.dtype, like=gates)
    last = [np.zeros((directions, batch, hidden), gates.dtype, like=gates) for _ in initial]
    rows = np.arange(batch, like=gates)
    for direction, backward in enumerate(backwards):
        states = tuple((zero if given is None else given)[direction] for given, zero in zip(initial, last))
        for step in range(int(ends.max(initial=0))):
            # A row that has ended stays, as zeros. With 8-bit weights its last state still counts toward one scale.
            going, ending = (step < ends)[:, None], step == ends - 1
            times = np.where(step < ends, ends - 1 - step, step) if backward else step
            states = tuple(
                np.where(going, state, 0) for state in cell(direction, gates[times, rows, direction], states)
            )
            y[times, rows, direction] = states[0]
            for result, state in zip(last, states):
                result[direction, ending] = state[ending]
    return (y, *last)


@op("LSTMSteps", domain=INTERNAL, shape=_steps_types, axes=_steps_axes)
def lstm_steps(
    gates: np.ndarray,
    r: np.ndarray,
    lengths: np.ndarray | None = None,
    initial_h: np.ndarray | None = None,
    initial_c: np.ndarray | None = None,
    peepholes: np.ndarray | None = None,
    r_scale: np.ndarray | None = None,
    r_zero_point: np.ndarray | None = None,
    *,
    backwards: Sequence[bool],
    activations: Activations,
    clip: float | None = None,
    input_forget: int = 0,
) -> tuple[np.ndarray, ...]:
    """With `r_scale` ([directions] or [directions, 4 * hidden]), `r` is 8-bit and h is quantised at each step."""

    def recur(direction: int, h: np.ndarray) -> np.ndarray:
        if r_scale is None or r_zero_point is None:
            return h @ r[direction]
        quantized, scale, zero_point = dynamic_quantize_linear(h)
        sums = matmul_integer(quantized, r[direction], zero_point, r_zero_point[direction])
        return sums.astype(h.dtype) * (scale * r_scale[direction])

    def cell(direction: int, inputs: np.ndarray, states: States) -> States:
        (h, c), (gate, candidate, output) = states, activations[direction]
        i, o, f, g = np.split(inputs + recur(direction, h), 4, axis=1)
        peep = None if peepholes is None else peepholes[direction].reshape(3, -1)
        i = gate(i if peep is None else i + peep[0] * c, clip)
        f = 1 - i if input_forget else gate(f if peep is None else f + peep[2] * c, clip)
        c = f * c + i * candidate(g, clip)
        return gate(o if peep is None else o + peep[1] * c, clip) * output(c), c

    return _unroll(cell, gates, r.shape[1], lengths, (initial_h, initial_c), backwards)


@op("GRUSteps", domain=INTERNAL, shape=_steps_types, axes=_steps_axes)
def gru_steps(
    gates: np.ndarray,
    r: np.ndarray,
    lengths: np.ndarray | None = None,
    initial_h: np.ndarray | None = None,
    candidate_bias: np.ndarray | None = None,
    *,
    backwards: Sequence[bool],
    activations: Activations,
    clip: float | None = None,
    linear_before_reset: int = 0,
) -> tuple[np.ndarray, ...]:
    """`candidate_bias` ([directions, hidden]) is the one bias that the reset gate may multiply."""
    split = 2 * r.shape[1]

    def cell(direction: int, inputs: np.ndarray, states: States) -> States:
        (h,), (gate, candidate) = states, activations[direction]
        update, reset = np.split(gate(inputs[:, :split] + h @ r[direction, :, :split], clip), 2, axis=1)
        weights, bias = r[direction, :, split:], 0 if candidate_bias is None else candidate_bias[direction]
        recurred = reset * (h @ weights + bias) if linear_before_reset else (reset * h) @ weights + bias
        return ((1 - update) * candidate(inputs[:, split:] + recurred, clip) + update * h,)

    return _unroll(cell, gates, r.shape[1], lengths, (initial_h,), backwards)


@op("RNNSteps", domain=INTERNAL, shape=_steps_types, axes=_steps_axes)
def rnn_steps(
    gates: np.ndarray,
    r: np.ndarray,
    lengths: np.ndarray | None = None,
    initial_h: np.ndarray | None = None,
    *,
    backwards: Sequence[bool],
    activations: Activations,
    clip: float | None = None,
) -> tuple[np.ndarray, ...]:
    def cell(direction: int, inputs: np.ndarray, states: States) -> States:
        return (activations[direction][0](inputs + states[0] @ r[direction], clip),)

    return _unroll(cell, gates, r.shape[1], lengths, (initial_h,), backwards)


def steps_attributes(
    kind: str,
    *,
    direction: str = "forward",
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    hidden_size: int = 0,
    **others: Any,
) -> dict[str, Any]:
    """Only the activations that take an alpha or a beta use one up."""
    if direction not in _BACKWARDS:
        raise ValueError(f"direction cannot be {direction!r}")
    backwards, count = _BACKWARDS[direction], len(_DEFAULT_FUNCTIONS[kind])
    names = [name.lower() for name in activations or _DEFAULT_FUNCTIONS[kind] * len(backwards)]
    if len(names) < count * len(backwards) or not _FUNCTIONS.keys() >= set(names):
        raise ValueError(f"activations must name {count} known functions for each direction: {list(activations)}")
    supplies = iter(activation_alpha), iter(activation_beta)
    found = [Activation(name, tuple(next(*pair) for pair in zip(supplies, _FUNCTIONS[name][1]))) for name in names]
    grouped = tuple(tuple(found[i * count : (i + 1) * count]) for i in range(len(backwards)))
    return {"backwards": backwards, "activations": grouped, **others}


def summed_biases(b: Builder, bias: Value) -> Value:
    return b.op("Add", *b.multi("Split", 2, bias, axis=1, num_outputs=2))


def _gru_biases(b: Builder, bias: Value) -> tuple[Value, Value]:
    hidden = int(bias.shape[1]) // 6
    own, gates, candidate = b.multi("Split", 3, bias, [3 * hidden, 2 * hidden, hidden], axis=1)
    return b.op("Add", own, b.op("Pad", gates, [0, 0, 0, hidden])), candidate


def _recurrent(kind: str) -> None:
    @lowering(kind, since=7)
    def lower(
        b: Builder, x: Value, w: Value, r: Value, *rest: Value | None, layout: int = 0, **attrs: Any
    ) -> list[Value]:
        def time_first(value: Value | None) -> Value | None:
            return value and widen(b, b.op("Transpose", value, perm=(1, 0, 2)) if layout else value)

        bias, lengths, h, c, peepholes = (rest + (None,) * 5)[:5]
        directions, width, features = map(int, w.shape)
        weights = b.op("Transpose", b.op("Reshape", widen(b, w), [directions * width, features]), perm=(1, 0))
        gates = b.op("MatMul", time_first(x), weights)
        extras = [time_first(c), peepholes and widen(b, peepholes)]
        if bias:
            if kind == "GRU":
                bias, extras[0] = _gru_biases(b, widen(b, bias))
            else:
                bias = summed_biases(b, widen(b, bias))
            gates = b.op("Add", gates, b.op("Reshape", bias, [directions * width]))
        y, *states = b.multi(
            f"{kind}Steps",
            3 if kind == "LSTM" else 2,
            b.op("Reshape", gates, [0, 0, directions, width]),
            b.op("Transpose", widen(b, r), perm=(0, 2, 1)),
            lengths,
            time_first(h),
            *extras,
            domain=INTERNAL,
            **steps_attributes(kind, **attrs),
        )
        y = b.op("Transpose", y, perm=(1, 0, 2, 3) if layout else (0, 2, 1, 3))
        states = [b.op("Transpose", state, perm=(1, 0, 2)) if layout else state for state in states]
        return [b.cast(result, x.dtype) for result in (y, *states)]


for _kind in _DEFAULT_FUNCTIONS:
    _recurrent(_kind)
