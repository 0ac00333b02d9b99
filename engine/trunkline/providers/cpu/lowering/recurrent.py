"""The sequential part of LSTM, GRU and RNN."""

from functools import partial

import numpy as np

from trunkline.graph import Node, Value
from trunkline.ops.registry import INTERNAL
from trunkline.providers.cpu.jit import BOOL, F32, I32, U8
from trunkline.providers.cpu.kernels.cells import ACTIVATIONS, stages_of
from trunkline.providers.cpu.kernels.recurrent import Recurrence, new_counters, recurrent
from trunkline.providers.cpu.kernels.recurrent_product import Quantised, Weights
from trunkline.providers.cpu.kernels.register_tile import panel_width
from trunkline.providers.cpu.lowering.integer_products import from_quads, quad_panels, summaries
from trunkline.providers.cpu.lowering.packing import panels_of
from trunkline.providers.cpu.lowering.registry import CpuLowering, native
from trunkline.providers.strided import View
from trunkline.providers.terms import Term
from trunkline.weights import Weight, derive, intern


def _suits(node: Node) -> bool:
    forward, *others = node.attrs["activations"]
    known = all(name in ACTIVATIONS for name, _ in forward) and all(other == forward for other in others)
    constants = [node.input(1), *node.inputs[6:]]
    complete = len(node.inputs) <= 6 or (len(node.inputs) == 8 and node.input(6).dtype == F32)
    fixed = all(value and value.weight for value in constants)
    return known and complete and fixed and node.input(0).dtype == F32


@native(*(f"{INTERNAL}.{cell}Steps" for cell in ("LSTM", "GRU", "RNN")), when=_suits)
def lower_steps(low: CpuLowering, node: Node) -> None:
    is_lstm, stages, gates = node.op == "LSTMSteps", stages_of(node.op, node.attrs), low.view(node.input(0))
    shape = (*node.input(1).shape[:1], gates.shape[1], node.input(1).shape[1])

    def dense(position: int) -> View | None:
        return (value := node.optional(position)) and low.dense(low.view(value))

    lengths, states = dense(2), View.new(F32, (3, *shape))
    y, last, memory = [*map(low.new, node.outputs), View.new(F32, shape), View.new(F32, shape)][:3]
    _start(low, node.optional(3), None, states.restrided(shape, states.strides[1:]))
    if is_lstm:
        _start(low, node.optional(4), lengths, memory)
    if lengths:
        low.fill(last, 0.0)
    gates = gates if gates.strides[-1] == 1 else low.dense(gates)
    parameters = dense(5 if is_lstm else 4)
    job = Recurrence(node.attrs, stages, _weights(low, node), gates, lengths, parameters, states, memory, y, last)
    low.fill(counters := new_counters(job), 0)
    with low.kernel() as k:
        recurrent(k, job, counters)


def _start(low: CpuLowering, initial: Value | None, lengths: View | None, state: View) -> None:
    """With `lengths`, an empty sequence's state is 0."""
    zero = Term("Number", F32, number=0.0)
    term = Term.load(low.view(initial).broadcast(state.shape)) if initial else zero
    if initial and lengths:
        runs = Term("Cast", BOOL, (Term.load(lengths.with_axes(1, [1]).broadcast(state.shape)),))
        term = Term.of("Where", runs, term, zero)
    low.compute(term, state)


def _weights(low: CpuLowering, node: Node) -> Weights:
    """A group is four vectors of units where it can be, so that a single row keeps the multipliers busy."""
    source = node.input(1).weight
    assert source
    hidden, lanes = source.shape[1], low.target.lanes
    units = lanes * (4 if hidden > 2 * lanes else 2 if hidden > lanes else 1)
    width = (
        units if node.optional(6) else min(units, panel_width(low.target, F32))
    )  # floats take panels in pairs instead
    panels = derive(f"gates {units} {width}", [source], partial(_panels, source, units, width))
    quantised = _quantised(low, node, source, View.of(panels)) if node.optional(6) else None
    source.give_way_to(panels, partial(_unpacked, source.dtype, source.shape, units))
    return Weights(View.of(panels), source.shape[2] // hidden, hidden, units, quantised)


def _quantised(low: CpuLowering, node: Node, source: Weight, panels: View) -> Quantised:
    middle = 128 * (source.dtype == U8)
    sums = derive("column sums", [source], lambda: source.array.sum(1, I32) - middle * source.shape[1])
    excess = node.input(7).array.astype(I32) - middle
    chunks = summaries(low.target, panels, int(panels.shape[2]))
    return Quantised(chunks, low.view(node.input(6)), View.of(sums), View.of(intern(excess)) if excess.any() else None)


def _panels(source: Weight, units: int, width: int) -> np.ndarray:
    """[direction, depth, gate * hidden] as `Weights.panels`."""
    (directions, hidden, _), is_float = source.shape, source.dtype == F32
    margins = [(0, 0)] * 3 + [(0, -hidden % units)]
    by_gate = source.array.reshape(directions, hidden, -1, hidden)
    padded = np.pad(by_gate, margins, constant_values=128 * (source.dtype == U8))
    matrix = padded.reshape(*padded.shape[:3], -1, units).swapaxes(2, 3).reshape(*padded.shape[:2], -1)
    return (panels_of if is_float else quad_panels)(matrix, 1, width)


def _unpacked(dtype: np.dtype, shape: tuple[int, ...], units: int, panels: np.ndarray) -> np.ndarray:
    (directions, hidden, columns), lines = shape, panels if dtype == F32 else from_quads(panels, dtype)
    matrix = lines.swapaxes(1, 2)[:, :hidden].reshape(directions, hidden, -1, columns // hidden, units)
    return matrix.swapaxes(2, 3).reshape(directions, hidden, columns // hidden, -1)[..., :hidden].reshape(shape)
