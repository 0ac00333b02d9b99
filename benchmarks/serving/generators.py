"""Load from wrk and h2load, which leave the cores to the server as a Python client would not. Replies are checked."""

import json
import re
import struct
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import numpy as np

from benchmarks.measure import FLOAT_TOLERANCE, relative_error
from trunkline_server.protos import message_class
from trunkline_server.request import DATATYPES, DTYPES

PATIENCE_SECONDS = 60
_SERVICE = "/inference.GRPCInferenceService"
_FRAME_HEAD = struct.Struct(">BI")


@dataclass(frozen=True)
class Request:
    """One tensor for a model, and the outputs that it must give. The id stops servers from making up their own."""

    model: str
    name: str
    array: np.ndarray
    expected: Mapping[str, np.ndarray]

    def _tensor(self, **fields: Any) -> dict[str, Any]:
        return {"name": self.name, "datatype": DATATYPES[self.array.dtype], "shape": self.array.shape, **fields}

    @cached_property
    def as_json(self) -> bytes:
        tensor = self._tensor(data=self.array.ravel().tolist())
        return json.dumps({"id": "1", "inputs": [tensor]}, separators=(",", ":")).encode()

    @cached_property
    def binary_head(self) -> bytes:
        tensor = self._tensor(parameters={"binary_data_size": self.array.nbytes})
        return json.dumps({"id": "1", "inputs": [tensor]}).encode()

    @cached_property
    def as_protobuf(self) -> bytes:
        return message_class("inference.ModelInferRequest")(
            model_name=self.model, id="1", inputs=[self._tensor()], raw_input_contents=[self.array.tobytes()]
        ).SerializeToString()

    def check(self, outputs: Mapping[str, np.ndarray]) -> None:
        """Outputs are compared flat, since some servers give one value a row a trailing axis."""
        actual = [outputs[name].ravel() for name in self.expected]
        if (error := relative_error(actual, [array.ravel() for array in self.expected.values()])) > FLOAT_TOLERANCE:
            raise RuntimeError(f"model {self.model} gave a wrong answer: relative error {error:.2g}")


class Result(NamedTuple):
    replies: int
    seconds: float
    p50: float = float("nan")
    p99: float = float("nan")


def post(url: str, request: Request, connections: int, seconds: int, binary: bool = False, pause_ms: int = 0) -> Result:
    """A closed loop over HTTP. The status and the values of every reply are checked."""
    with tempfile.TemporaryDirectory() as scratch:
        body = Path(scratch, "body")
        body.write_bytes(request.binary_head + request.array.tobytes() if binary else request.as_json)
        report = _run(
            *("wrk", "-t1", f"-c{connections}", f"-d{seconds}", f"--timeout={PATIENCE_SECONDS}"),
            *("-s", Path(__file__).with_name("post.lua"), f"{url}/v2/models/{request.model}/infer"),
            *("--", body, len(request.binary_head) if binary else 0, pause_ms),
        )
        replies = body.with_suffix(".replies").read_bytes().split(b"\0")[:-1]
    count, *microseconds, errors = map(float, report.splitlines()[-1].split())
    if errors:
        raise RuntimeError(f"{errors:.0f} requests failed:\n{report}\n{[reply[:200] for reply in replies[:3]]}")
    if not replies:
        raise RuntimeError(f"{url} answered no request in {seconds} s")
    for reply in replies:
        outputs = json.loads(reply)["outputs"]
        request.check({output["name"]: np.array(output["data"], DTYPES[output["datatype"]]) for output in outputs})
    return Result(int(count), *(value / 1e6 for value in microseconds))


def call(address: str, request: Request, connections: int, each: int, streamed: bool = False) -> Result:
    """`each` gRPC requests on every connection: one after another, or pipelined on one stream.

    h2load shows no replies, so one is checked beforehand and the bytes received must be that many of its size.
    """
    method = f"{_SERVICE}/ModelStreamInfer" if streamed else f"{_SERVICE}/ModelInfer"
    reply_bytes = _FRAME_HEAD.size + len(_checked_reply(address, method, request, streamed))
    frame = _FRAME_HEAD.pack(0, len(request.as_protobuf)) + request.as_protobuf
    replies = connections * each
    with tempfile.NamedTemporaryFile() as body:
        Path(body.name).write_bytes(frame * each if streamed else frame)
        report = _run(
            *("h2load", "-t1", "-m1", f"-c{connections}", f"-n{connections if streamed else replies}", "-d", body.name),
            *("-H", "content-type: application/grpc", "-H", "te: trailers", f"http://{address}{method}"),
        )
    if int(re.search(r"\((\d+)\) data", report)[1]) != replies * reply_bytes:
        raise RuntimeError(f"expected {replies} replies of {reply_bytes} bytes:\n{report}")
    elapsed, unit = re.search(r"finished in ([\d.]+)(s|ms|us)", report).groups()
    return Result(replies, float(elapsed) * {"s": 1, "ms": 1e-3, "us": 1e-6}[unit])


def _checked_reply(address: str, method: str, request: Request, streamed: bool) -> bytes:
    with grpc.insecure_channel(address) as channel:
        (reply,) = channel.stream_stream(method)(iter([request.as_protobuf]), timeout=PATIENCE_SECONDS)
    if request.expected:
        kind = "inference.ModelStreamInferResponse" if streamed else "inference.ModelInferResponse"
        message = message_class(kind).FromString(reply)
        request.check(_grpc_outputs(message.infer_response if streamed else message))
    return reply


def _grpc_outputs(message: Any) -> dict[str, np.ndarray]:
    if blobs := message.raw_output_contents:
        return {each.name: np.frombuffer(blob, DTYPES[each.datatype]) for each, blob in zip(message.outputs, blobs)}
    return {each.name: np.array(each.contents.ListFields()[0][1], DTYPES[each.datatype]) for each in message.outputs}


def _run(*command: object) -> str:
    arguments = list(map(str, command))
    return subprocess.run(arguments, stdout=subprocess.PIPE, text=True, check=True, timeout=PATIENCE_SECONDS).stdout
