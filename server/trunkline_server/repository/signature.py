"""A model's inputs and outputs as clients see them: what the graph declares, refined by the configuration."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from trunkline_server.repository.config import InputConfig, ModelConfig, OutputConfig, Shape, TensorConfig
from trunkline_server.repository.errors import LoadError
from trunkline_server.repository.files import Files, read_text
from trunkline_server.request import DATATYPE_OF_ONNX_TYPE, TensorSpec

Specs: TypeAlias = dict[str, TensorSpec]


def graph_inputs(session: Any, config: ModelConfig) -> Specs:
    """An initializer that the graph lets callers override is an input only if the configuration lists it."""
    defaults = [arg for arg in session.get_overridable_initializers() if arg.name in config.inputs]
    for arg in session.get_inputs():
        if _datatype(arg) is None:
            raise LoadError(f"input '{arg.name}' is a {arg.type}, which the protocol cannot carry")
    required = {arg.name: _spec(arg, optional=arg.type.startswith("optional")) for arg in session.get_inputs()}
    return required | {arg.name: _spec(arg, optional=True) for arg in defaults}


def graph_outputs(session: Any, labels: Mapping[str, tuple[str, ...]], notes: list[str]) -> Specs:
    specs = {}
    for arg in session.get_outputs():
        if arg.type in DATATYPE_OF_ONNX_TYPE:
            specs[arg.name] = _spec(arg, labels=labels.get(arg.name, ()))
        else:
            notes.append(f"output '{arg.name}' is not served: the protocol cannot carry a {arg.type}")
    if not specs:
        raise LoadError("the model has no output that the protocol can carry")
    fixed = [spec for spec in specs.values() if spec.shape and spec.shape[0] != -1]
    if fixed and session.batching().rows_independent:  # LightGBM's converter declares one label for any batch
        specs |= {spec.name: replace(spec, shape=(-1, *(spec.shape or ())[1:])) for spec in fixed}
    return specs


def _datatype(arg: Any) -> str | None:
    return DATATYPE_OF_ONNX_TYPE.get(arg.type[len("optional(") : -1] if arg.type.startswith("optional") else arg.type)


def _spec(arg: Any, **more: Any) -> TensorSpec:
    shape = (
        None if arg.shape is None else tuple(size if isinstance(size, int) and size >= 0 else -1 for size in arg.shape)
    )
    # ONNX Runtime's API shows a scalar and an unknown rank alike, so neither may be held against a request.
    return TensorSpec(arg.name, _datatype(arg) or "", shape or None, **more)


def configure_inputs(specs: Specs, config: ModelConfig, notes: list[str]) -> Specs:
    _check_names("input", config.inputs, specs)
    result = {}
    for name, spec in specs.items():
        declared = config.inputs.get(name, InputConfig())
        result[name], conflict = _refine("input", spec, declared)
        if conflict:
            raise LoadError(conflict)
        if declared.optional and not spec.optional:
            notes.append(f"optional has no effect on input '{name}': the graph has no default for it")
        if config.max_batch_size and (shape := result[name].shape) and shape[0] != -1:
            raise LoadError(
                f"max_batch_size needs a free first axis, but input '{name}' has shape {list(shape)}; "
                "set max_batch_size to 0, or export the model with a dynamic batch axis"
            )
    return result


def configure_outputs(specs: Specs, config: ModelConfig, folder: Path, files: Files, notes: list[str]) -> Specs:
    _check_names("output", (*config.serve_outputs, *config.outputs), specs)
    result = {}
    for name in config.serve_outputs or specs:
        declared = config.outputs.get(name, OutputConfig())
        spec, conflict = _refine("output", specs[name], declared)
        if conflict:  # converters often declare wrong output shapes, so the configuration may well be right
            notes.append(conflict)
        result[name] = replace(spec, labels=_labels(declared, folder, files) or spec.labels)
    return result


def _check_names(kind: str, names: Iterable[str], specs: Specs) -> None:
    for name in names:
        if name not in specs:
            raise LoadError(f"the configuration names {kind} '{name}', but the model has {', '.join(map(repr, specs))}")


def _refine(kind: str, spec: TensorSpec, declared: TensorConfig) -> tuple[TensorSpec, str]:
    """The spec with its configured shape, and how that contradicts the graph, if it does."""
    what = f"{kind} '{spec.name}'"
    if declared.datatype not in (None, spec.datatype):
        raise LoadError(f"{what} is {spec.datatype} in the model but {declared.datatype} in its configuration")
    if declared.shape is None:
        return spec, ""
    inner = declared.shape if declared.reshape is None else declared.reshape
    both = common_shape(inner, spec.shape)
    if both is None:
        conflict = f"{what} has shape {list(spec.shape or ())} in the model but {list(inner)} in its configuration"
        return replace(spec, shape=declared.shape), conflict
    return replace(spec, shape=both if declared.reshape is None else declared.shape), ""


def common_shape(first: Shape, second: Shape | None) -> Shape | None:
    """The shape that satisfies both, or None if they disagree."""
    if second is None:
        return first
    if len(first) != len(second) or any(-1 not in (a, b) and a != b for a, b in zip(first, second)):
        return None
    return tuple(map(max, first, second))


def _labels(declared: OutputConfig, folder: Path, files: Files) -> tuple[str, ...]:
    if not declared.labels_file:
        return declared.labels
    # Spaces stay, as in Triton: in a vocabulary, " ", "the" and " the" are three classes.
    text = read_text(files.require(folder, declared.labels_file)).rstrip("\n")
    return tuple(text.split("\n")) if text else ()


def has_batch_axis(specs: Iterable[TensorSpec], config: ModelConfig) -> bool:
    """As in Triton: the configuration decides if it gives shapes, and otherwise a free first axis on every tensor."""
    if config.max_batch_size or any(tensor.shape for tensor in config.inputs.values()):
        return config.max_batch_size > 0
    return all(spec.shape and spec.shape[0] == -1 for spec in specs)
