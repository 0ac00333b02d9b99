"""The sequential part of LSTM, GRU and RNN."""

from functools import partial

import numpy as np

from trunkline.graph import Node, Value
from trunkline.ops.registry import INTERNAL
from trunkline.providers.cpu.jit import BOOL, F32, I32, U8
from trunkline.providers.cpu.kernels.cells import ACTIVATIONS, Stage, stages_of
from trunkline.providers.cpu.kernels.overflow import QUAD
from trunkline.providers.cpu.kernels.recurrent import Quantised, Recurrence, new_counters, recurrent, units_in_panel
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
    panels = [_packed(low, node.input(1), stage, only=len(stages) == 1) for stage in stages]
    gates = gates if gates.strides[-1] == 1 else low.dense(gates)
    quantised = _quantised(low, node, panels[0]) if node.optional(6) else None
    job = Recurrence(
        node.attrs, stages, panels, gates, lengths, dense(5 if is_lstm else 4), quantised, states, memory, y, last
    )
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


def _quantised(low: CpuLowering, node: Node, panels: View) -> Quantised:
    excess = node.input(7).array.astype(I32) - 128 * (node.input(1).dtype == U8)
    zero_points = View.of(intern(excess)) if excess.any() else None
    return Quantised(summaries(low.target, panels, int(panels.shape[2])), low.view(node.input(6)), zero_points)


def _packed(low: CpuLowering, r: Value, stage: Stage, only: bool) -> View:
    """[direction, depth, gate * hidden] as panels that each hold all the stage's gates for a few hidden units."""
    source, each = r.weight, units_in_panel(low.target, stage)
    assert source
    panels = derive(f"gates {stage.gates} {each}", [source], partial(_interleaved, source, stage.gates, each))
    if only:
        source.give_way_to(panels, partial(_separated, source.dtype, source.shape, each))
    return View.of(panels)


def _interleaved(source: Weight, gates: range, each: int) -> np.ndarray:
    directions, hidden, _ = source.shape
    by_gate, is_float = source.array.reshape(directions, hidden, -1, hidden)[:, :, gates], source.dtype == F32
    margins = [(0, 0), (0, 0 if is_float else -hidden % QUAD), (0, 0), (0, -hidden % each)]
    padded = np.pad(by_gate, margins, constant_values=128 * (source.dtype == U8))
    matrix = padded.reshape(*padded.shape[:3], -1, each).swapaxes(2, 3).reshape(*padded.shape[:2], -1)
    return (panels_of if is_float else quad_panels)(matrix, 1, len(gates) * each)


def _separated(dtype: np.dtype, shape: tuple[int, ...], each: int, panels: np.ndarray) -> np.ndarray:
    hidden, elements = shape[1], panels if dtype == F32 else from_quads(panels, dtype)
    by_gate = elements.reshape(*elements.shape[:3], -1, each).transpose(0, 2, 3, 1, 4)
    return by_gate.reshape(*by_gate.shape[:3], -1)[:, :hidden, :, :hidden].reshape(shape)
