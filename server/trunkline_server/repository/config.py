"""A model's settings. model.toml spells them directly; Triton's and MLServer's files are translated into them."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)

from trunkline_server.repository.errors import LoadError
from trunkline_server.request import DTYPES
from trunkline_server.settings import explain


def _known_datatype(name: str) -> str:
    if name not in DTYPES:
        raise ValueError(f"'{name}' is not one of {', '.join(DTYPES)}")
    return name


Datatype = Annotated[str, AfterValidator(_known_datatype)]
Shape = tuple[Annotated[int, Field(ge=-1)], ...]
Pooling = Literal["mean", "cls", "max", "last", "mean_sqrt_len", "weighted_mean"]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class TensorConfig(_Section):
    datatype: Datatype | None = None
    shape: Shape | None = None
    """What clients see, batch axis included."""
    reshape: Shape | None = None
    """What the graph sees. Its free dimensions are those of `shape`, in order."""

    @model_validator(mode="after")
    def _reshape_keeps_the_elements(self) -> Self:
        if self.reshape is None:
            return self
        if self.shape is None:
            raise ValueError("reshape needs shape")
        if _sizes_between_free_axes(self.shape) != _sizes_between_free_axes(self.reshape):
            raise ValueError(f"shape {list(self.shape)} cannot be reshaped to {list(self.reshape)}")
        return self


def _sizes_between_free_axes(shape: Shape) -> list[int]:
    sizes = [1]
    for dimension in shape:
        if dimension == -1:
            sizes.append(1)
        else:
            sizes[-1] *= dimension
    return sizes


class InputConfig(TensorConfig):
    optional: bool = False
    format: Literal["NONE", "NHWC", "NCHW"] = "NONE"


class OutputConfig(TensorConfig):
    labels: tuple[str, ...] = ()
    labels_file: str = ""


class QueueConfig(_Section):
    timeout_secs: NonNegativeFloat = 0.0
    allow_timeout_override: bool = True
    on_timeout: Literal["reject", "delay"] = "reject"
    max_size: NonNegativeInt = 0


class WarmupInput(_Section):
    shape: tuple[NonNegativeInt, ...] | None = None
    data: Literal["zeros", "ones", "random"] = "zeros"
    file: str = ""
    """Raw bytes in the protocol's binary layout: the whole tensor, or one row to repeat."""


class WarmupConfig(_Section):
    count: PositiveInt = 1
    inputs: dict[str, WarmupInput] = {}


class TextConfig(_Section):
    """Overrides what the model's Hugging Face files say."""

    pooling: Pooling | None = None
    normalize: bool | None = None
    max_tokens: PositiveInt | None = None
    truncate: bool = False
    """Whether a tokenizer model cuts text that is too long; otherwise it refuses it."""


class SharedTensors(_Section):
    file: str
    names: dict[str, str] = {}
    """From the model's initializer to the file's tensor. Empty: every name that both have."""


class OperatorConfig(_Section):
    """One installed operator as a model. Its inputs and outputs are the model's, in the order of their tables."""

    domain: str
    name: str
    version: PositiveInt = 1
    attributes: dict[str, int | float | str | list[int] | list[float] | list[str]] = {}


class StepConfig(_Section):
    model: str
    version: NonNegativeInt | None = None
    inputs: dict[str, str] = {}
    """From the model's input to the ensemble's tensor. An input left out reads the tensor of its own name."""
    outputs: dict[str, str] | None = None
    """From the model's output to the ensemble's tensor. If absent, every output under its own name."""


class ModelConfig(_Section):
    file: str = ""
    versions: Literal["all"] | tuple[NonNegativeInt, ...] | None = None
    latest_versions: PositiveInt = 1

    inputs: dict[str, InputConfig] = {}
    outputs: dict[str, OutputConfig] = {}
    serve_outputs: tuple[str, ...] = ()
    max_batch_size: NonNegativeInt = 0

    batching: Literal["auto", "wanted", "off", "vouch"] = "auto"
    packing: bool = True
    threads: NonNegativeInt = 0
    priority: PositiveInt = 5
    priority_levels: NonNegativeInt = 0
    queue: QueueConfig = QueueConfig()
    queue_by_priority: dict[PositiveInt, QueueConfig] = {}

    providers: tuple[str, ...] = ()
    provider_options: dict[str, dict[str, str | int]] = {}
    gpu: NonNegativeInt = 0
    session_config: dict[str, str] = {}
    shared_tensors: tuple[SharedTensors, ...] = ()
    warmup: tuple[WarmupConfig, ...] | None = None
    """None tries one made-up request; an empty list runs nothing."""
    text: TextConfig = TextConfig()
    operator: OperatorConfig | None = None
    steps: tuple[StepConfig, ...] = ()
    metric_tags: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_]+$")], str] = {}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.priority_levels and max([self.priority, *self.queue_by_priority]) > self.priority_levels:
            raise ValueError(f"priorities must lie between 1 and priority_levels ({self.priority_levels})")
        if sum(map(bool, (self.steps, self.operator, self.file or self.shared_tensors))) > 1:
            raise ValueError("a model has only one of: steps, an operator, or a file and its shared_tensors")
        tensors = [*self.inputs.values(), *self.outputs.values()]
        if self.operator and not (self.outputs and all(tensor.datatype for tensor in tensors)):
            raise ValueError("an operator needs [inputs.NAME] and [outputs.NAME] tables, each with a datatype")
        return self

    def choose_versions(self, found: Collection[int]) -> list[int]:
        if self.versions is None:
            return sorted(found)[-self.latest_versions :]
        return sorted(found if self.versions == "all" else set(self.versions))


def validate_config(values: dict[str, Any], origin: str) -> ModelConfig:
    try:
        return ModelConfig.model_validate(values)
    except ValidationError as error:
        raise LoadError(f"{origin}: {explain(error)}") from None
