"""Opt-in: KServe's client, MLServer's codecs and grpcurl. Each claims protobuf names that tritonclient has, and pins
its own dependencies, so each gets an environment of its own."""

import json
import shutil
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

KSERVE = """
import asyncio, sys
import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig

def request(values, binary):
    tensor = InferInput("x", list(values.shape), "FP32")
    tensor.set_data_from_numpy(values, binary_data=binary)
    return InferRequest("echo_FP32", [tensor], request_id="k")

async def main(url, address):
    rest, grpc = InferenceRESTClient(RESTConfig(protocol="v2")), InferenceGRPCClient(address)
    assert await rest.is_server_live(url) and await rest.is_server_ready(url) and await rest.is_model_ready(url, "pair")
    assert await grpc.is_server_live() and await grpc.is_server_ready() and await grpc.is_model_ready("pair")
    for binary, last in [(False, 2.5), (True, np.inf)]:
        values = np.array([[0.1, last]], np.float32)
        over_http = await rest.infer(url, request(values, binary), model_name="echo_FP32")
        for reply in (over_http, await grpc.infer(request(values, binary))):
            assert reply.id == "k"
            np.testing.assert_array_equal(reply.outputs[0].as_numpy(), values)

asyncio.run(main(*sys.argv[1:]))
"""

MLSERVER = """
import sys, urllib.request
import grpc, numpy as np
from mlserver.codecs import NumpyCodec, StringCodec
from mlserver.grpc import converters, dataplane_pb2_grpc
from mlserver.types import InferenceRequest, InferenceResponse

def over_http(model, request):
    with urllib.request.urlopen(f"{sys.argv[1]}/v2/models/{model}/infer".replace(" ", "%20"),
                                request.model_dump_json().encode()) as reply:
        return InferenceResponse.model_validate_json(reply.read())

def over_grpc(model, request):
    stub = dataplane_pb2_grpc.GRPCInferenceServiceStub(grpc.insecure_channel(sys.argv[2]))
    message = converters.ModelInferRequestConverter.from_types(request, model_name=model)
    return converters.ModelInferResponseConverter.to_types(stub.ModelInfer(message))

for call in (over_http, over_grpc):
    def infer(model, tensor):
        return call(model, InferenceRequest(inputs=[tensor])).outputs[0]

    values = np.array([[0.5, np.nan if call is over_http else 1]], np.float32)  # its gRPC converter refuses NaN
    echoed = infer("echo_FP32", NumpyCodec.encode_input("x", values))
    np.testing.assert_array_equal(NumpyCodec.decode_output(echoed), values)
    looked_up = infer("look up", NumpyCodec.encode_input("index", np.array([2, 0])))
    assert NumpyCodec.decode_output(looked_up).tolist() == [30, 10]
    texts = StringCodec.encode_input("x", ["né", "b"], use_bytes=call is over_grpc)
    assert StringCodec.decode_output(infer("echo_BYTES", texts)) == ["né", "b"]
"""


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("package", "script"), [("kserve==0.21.0", KSERVE), ("mlserver==1.7.1", MLSERVER)], ids=["kserve", "mlserver"]
)
def test_python_clients(server, tmp_path, package, script):
    python = tmp_path / "bin" / "python"
    run(sys.executable, "-m", "venv", "--upgrade-deps", tmp_path)  # an old pip fails to resolve MLServer
    run(python, "-m", "pip", "install", "--quiet", "--no-compile", package)
    run(python, "-c", script, server.url, server.grpc)


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_needs_no_proto_files(server):
    def call(method, request):
        return json.loads(run("grpcurl", "-plaintext", "-d", json.dumps(request), server.grpc, method))

    assert "inference.GRPCInferenceService" in run("grpcurl", "-plaintext", server.grpc, "list")
    assert call("grpc.health.v1.Health/Check", {}) == {"status": "SERVING"}
    tensor = {"name": "x", "datatype": "UINT8", "shape": [1, 3], "contents": {"uint_contents": [97, 98, 99]}}
    reply = call("inference.GRPCInferenceService/ModelInfer", {"model_name": "echo_UINT8", "inputs": [tensor]})
    assert reply["rawOutputContents"] == ["YWJj"]
