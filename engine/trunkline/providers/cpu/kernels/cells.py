"""One step of each recurrent cell, on a vector of hidden units."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from trunkline.providers.cpu.jit import Pointer, Val
from trunkline.providers.cpu.kernels import functions

ACTIVATIONS: dict[str, Callable[..., Val]] = {
    "sigmoid": functions.sigmoid,
    "tanh": functions.tanh,
    "relu": lambda x: x.at_least(0.0),
    "softsign": lambda x: x / (abs(x) + 1.0),
    "leakyrelu": lambda x, alpha: (x < 0.0).select(x * alpha, x),
    "thresholdedrelu": lambda x, alpha: (x > alpha).select(x, 0.0),
    "affine": lambda x, alpha, beta: x * alpha + beta,
    "scaledtanh": lambda x, alpha, beta: functions.tanh(x * beta) * alpha,
    "hardsigmoid": lambda x, alpha, beta: (x * alpha + beta).at_least(0.0).at_most(1.0),
}


@dataclass(frozen=True)
class Units:
    """Some consecutive hidden units of one row. Gates are numbered in ONNX's order."""

    attrs: Mapping[str, Any]
    lanes: int
    given: Callable[[int], Val]
    """The input's share of a gate."""
    recurred: Callable[[int], Val]
    """The state's share."""
    parameter: Callable[[int], Val] | None
    """LSTM's peepholes, or GRU's candidate bias."""
    h: Pointer
    memory: Pointer
    """LSTM's cell state, or the update gate between the stages of a GRU."""

    def activate(self, position: int, x: Val, clipped: bool = True) -> Val:
        (name, parameters), clip = self.attrs["activations"][0][position], self.attrs["clip"]
        return ACTIVATIONS[name](x.at_least(-clip).at_most(clip) if clipped and clip is not None else x, *parameters)

    def total(self, gate: int) -> Val:
        return self.given(gate) + self.recurred(gate)


class Stage(NamedTuple):
    """Multiplies what the stage before it gave by the weights of `gates`. The last stage gives the next state."""

    gates: range
    cell: Callable[[Units], Val]


def stages_of(op: str, attrs: Mapping[str, Any]) -> list[Stage]:
    if op == "GRUSteps" and not attrs["linear_before_reset"]:
        return [Stage(range(2), _reset_state), Stage(range(2, 3), _gru_after_reset)]
    gates, cell = {"LSTMSteps": (4, _lstm), "GRUSteps": (3, _gru), "RNNSteps": (1, _rnn)}[op]
    return [Stage(range(gates), cell)]


def _lstm(units: Units) -> Val:
    def gate(position: int, c: Val) -> Val:
        total = units.total(position)
        return units.activate(0, units.parameter(position).fma(c, total) if units.parameter else total)

    c = units.memory.load(units.lanes)
    admitted = gate(0, c)
    kept = 1.0 - admitted if units.attrs["input_forget"] else gate(2, c)
    c = kept.fma(c, admitted * units.activate(1, units.total(3)))
    units.memory.store(c)
    return gate(1, c) * units.activate(2, c, clipped=False)


def _gru(units: Units) -> Val:
    return _updated(units, units.activate(0, units.total(0)), units.activate(0, units.total(1)) * _biased(units))


def _reset_state(units: Units) -> Val:
    units.memory.store(units.activate(0, units.total(0)))
    return units.activate(0, units.total(1)) * units.h.load(units.lanes)


def _gru_after_reset(units: Units) -> Val:
    return _updated(units, units.memory.load(units.lanes), _biased(units))


def _biased(units: Units) -> Val:
    return units.recurred(2) + units.parameter(0) if units.parameter else units.recurred(2)


def _updated(units: Units, update: Val, recurred: Val) -> Val:
    return update.fma(units.h.load(units.lanes), (1.0 - update) * units.activate(1, units.given(2) + recurred))


def _rnn(units: Units) -> Val:
    return units.activate(0, units.total(0))
