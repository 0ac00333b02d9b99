"""The protocol's JSON bodies. Those of the infer call only describe it: it reads and writes its own, faster."""

from typing import Any

from pydantic import BaseModel, Field

from trunkline_server.request import DTYPES


class Error(BaseModel):
    error: str


class Tensor(BaseModel):
    name: str
    datatype: str = Field(json_schema_extra={"enum": list(DTYPES)})
    shape: list[int]
    data: list[Any] = Field([], description="Row-major; flat, or nested in a request. Absent for binary data.")
    parameters: dict[str, Any] = Field({}, description="`binary_data_size`: the bytes that follow the JSON.")


class RequestedOutput(BaseModel):
    name: str
    parameters: dict[str, Any] = Field({}, description="`binary_data`; `classification`: how many classes to list.")


class InferBody(BaseModel):
    inputs: list[Tensor]
    outputs: list[RequestedOutput] = Field([], description="None means all.")
    id: str = Field("", description="Comes back in the reply.")
    parameters: dict[str, Any] = Field(
        {}, description="`priority`: 1 is the most urgent; `timeout` in microseconds; `binary_data_output`."
    )


class InferReply(BaseModel):
    model_name: str
    model_version: str
    outputs: list[Tensor]
    id: str = ""


class IndexBody(BaseModel):
    ready: bool = Field(False, description="List only the models that are ready.")


class ControlBody(BaseModel):
    parameters: dict[str, Any] = Field(
        {}, description="To load: `config`, as JSON text. To unload: `unload_dependents`."
    )
