"""Three real models in one server give ONNX Runtime's answers to every stock client."""

import functools
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

from benchmarks import contenders, models
from benchmarks.measure import relative_error
from tests.project.processes import curl_infer, free_ports, serving

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

REQUESTS = [
    ("minilm", 1, {"length": 1}),
    ("minilm", 1, {"length": 128}),
    ("minilm", 3, {"length": 37}),
    ("minilm", 2, {"length": 512}),
    ("minilm", 8, {"ragged": True}),
    ("resnet50-dynamo", 1, {}),
    ("resnet50-dynamo", 3, {}),
    ("forest", 1, {}),
    ("forest", 13, {}),
    ("forest", 10_000, {}),
]


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    for name in {name for name, _, _ in REQUESTS}:
        shutil.copy(models.path(name), repository)
    ports = free_ports()
    command = [Path(sys.executable).with_name("trunkline"), "serve", repository, *ports.flags()]
    with serving(command, ports, tmp_path_factory.mktemp("server") / "log"):
        yield ports


def ask_tritonclient(library, port, model, feed):
    inputs = [library.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)) for name, array in feed.items()]
    for tensor in inputs:
        tensor.set_data_from_numpy(feed[tensor.name()])
    with library.InferenceServerClient(f"127.0.0.1:{port}") as client:
        options = {"as_json": True} if library is tritonclient.grpc else {}
        outputs = client.get_model_metadata(model, **options)["outputs"]
        result = client.infer(model, inputs)
    return [result.as_numpy(output["name"]) for output in outputs]


def ask_curl(ports, model, feed):
    inputs = [
        {"name": name, "shape": array.shape, "datatype": np_to_triton_dtype(array.dtype), "data": array.tolist()}
        for name, array in feed.items()
    ]
    outputs = curl_infer(ports, model, {"inputs": inputs}).values()
    return [np.array(out["data"], triton_to_np_dtype(out["datatype"])).reshape(out["shape"]) for out in outputs]


@pytest.mark.parametrize(("model", "batch", "options"), REQUESTS, ids=str)
def test_every_client_gets_onnxruntime_answers(ports, model, batch, options):
    feed = models.feed(model, batch, **options)
    expected = contenders.load_onnxruntime(models.path(model), threads=1)(feed)
    clients = {
        "http": functools.partial(ask_tritonclient, tritonclient.http, ports.http),
        "grpc": functools.partial(ask_tritonclient, tritonclient.grpc, ports.grpc),
        "curl": functools.partial(ask_curl, ports),
    }
    errors = {name: relative_error(ask(model, feed), expected) for name, ask in clients.items()}
    assert max(errors.values()) < 1e-4, errors
