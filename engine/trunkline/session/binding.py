"""IOBinding: inputs and outputs named once, in buffers that the caller may own."""

from collections.abc import Sequence
from copy import copy
from typing import Any, Protocol

import numpy as np

from trunkline.errors import InvalidArgument
from trunkline.session.devices import Device, Host, device
from trunkline.session.options import RunOptions
from trunkline.session.values import ElementType, OrtValue, as_dtype, as_shape


class _Session(Protocol):
    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Any, run_options: RunOptions | None = None
    ) -> list[OrtValue]: ...


class IOBinding:
    """Not for two threads at once. Inputs are read at each run, so a bound buffer may be refilled between runs."""

    def __init__(self, session: _Session) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue | Device] = {}
        """Each is a buffer to fill, or the device on which the run should leave a new one."""
        self._results: list[OrtValue] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """The memory at `buffer_ptr` must stay valid for as long as it is bound."""
        self._inputs[name] = _over(device(device_type, device_id), buffer_ptr, element_type, shape)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: ElementType | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        where = device(device_type, device_id)
        if buffer_ptr is None:
            self._outputs[name] = where
        elif element_type is None or shape is None:
            raise InvalidArgument(f"output {name!r} is bound to an address, so it needs element_type and shape")
        else:
            self._outputs[name] = _over(where, buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """The last run's outputs, in the order in which they were bound."""
        if self._results is None:
            raise InvalidArgument("the binding has no outputs yet: run it first")
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [value.numpy().copy() if value.is_tensor() else value.data for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = None

    def synchronize_inputs(self) -> None:
        """A run starts after the copies that came before it, so there is nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """A run has ended when it returns, so there is nothing to wait for."""

    def run(self, session: _Session, run_options: RunOptions | None) -> None:
        if session is not self._session:
            raise InvalidArgument("the binding was made by another session")
        if not self._outputs:
            raise InvalidArgument("no output is bound")
        self._results = None
        places = (target if isinstance(target, Device) else target.device for target in self._outputs.values())
        if not all(isinstance(place, Host) for place in places):
            run_options = copy(run_options) if run_options else RunOptions()
            run_options.keeps_on_device = True
        values = session.run_with_ort_values(list(self._outputs), self._inputs, run_options)
        self._results = [_deliver(*bound, value) for bound, value in zip(self._outputs.items(), values)]


def _over(where: Device, address: int, element_type: ElementType, shape: Sequence[int]) -> OrtValue:
    dtype, sizes = as_dtype(element_type), as_shape(shape)
    if dtype == object:
        raise InvalidArgument("strings cannot be bound by address")
    if 0 in sizes:
        return OrtValue(where.empty(sizes, dtype), where)
    if address <= 0:
        raise InvalidArgument(f"{address} is not the address of a buffer")
    return OrtValue(where.at_address(address, sizes, dtype), where)


def _deliver(name: str, target: OrtValue | Device, value: OrtValue) -> OrtValue:
    """Buffers are filled after the run, so one buffer may be both an input and an output."""
    if isinstance(target, Device):
        return value.to(target)
    try:
        target.update_inplace(value)
    except InvalidArgument as error:
        raise InvalidArgument(f"output {name!r}: {error}") from None
    return target
