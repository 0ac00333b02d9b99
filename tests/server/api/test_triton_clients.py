"""Stock tritonclient against a real server. Each test runs over HTTP and over gRPC."""

import asyncio
import queue

import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.grpc.aio
import tritonclient.http as triton_http
import tritonclient.http.aio
from tritonclient.utils import InferenceServerException

from tests.server.api.models import MAX_BODY, assert_same, extremes
from tests.server.support import PATIENCE
from trunkline_server.request import DATATYPES, DTYPES

A = np.array([[1, 5, 3], [9, 2, 4]], np.float32)
B = np.array([[0.5, 1, 0], [1, 1, 8]], np.float32)


def inputs_for(module, arrays, **options):
    tensors = [module.InferInput(name, list(array.shape), DATATYPES[array.dtype]) for name, array in arrays.items()]
    for tensor, array in zip(tensors, arrays.values()):
        tensor.set_data_from_numpy(array, **options)
    return tensors


class Caller:
    def __init__(self, module, address):
        self.module, self.is_grpc = module, module is triton_grpc
        self.client = module.InferenceServerClient(address)

    def infer(self, model, arrays, **options):
        return self.client.infer(model, inputs_for(self.module, arrays), **options)

    def ask(self, method, *arguments):
        return getattr(self.client, method)(*arguments, **({"as_json": True} if self.is_grpc else {}))

    def failure(self, call, http_status, grpc_status):
        with pytest.raises(InferenceServerException) as raised:
            call()
        assert raised.value.status() == (f"StatusCode.{grpc_status}" if self.is_grpc else str(http_status))
        return raised.value.message()


@pytest.fixture(params=["http", "grpc"])
def caller(request, server):
    caller = Caller({"http": triton_http, "grpc": triton_grpc}[request.param], getattr(server, request.param))
    yield caller
    caller.client.close()


@pytest.mark.parametrize("datatype", DTYPES)
def test_every_datatype_comes_back_bit_for_bit(caller, datatype):
    values = extremes(datatype)
    assert_same(caller.infer(f"echo_{datatype}", {"x": values}).as_numpy("y"), values)


@pytest.mark.parametrize("datatype", [name for name in DTYPES if name != "BF16"])  # tritonclient refuses that one
def test_every_datatype_as_json(server, datatype):
    values = extremes(datatype)
    with triton_http.InferenceServerClient(server.http) as client:
        result = client.infer(
            f"echo_{datatype}",
            inputs_for(triton_http, {"x": values}, binary_data=False),
            outputs=[triton_http.InferRequestedOutput("y", binary_data=False)],
        )
    assert_same(result.as_numpy("y"), values)


def test_non_finite_floats_as_json(server):
    values = np.array([[np.nan, np.inf, -np.inf, 0.1]], np.float32)
    with triton_http.InferenceServerClient(server.http) as client:
        outputs = [triton_http.InferRequestedOutput("y", binary_data=False)]
        result = client.infer("echo_FP32", inputs_for(triton_http, {"x": values}, binary_data=False), outputs=outputs)
    np.testing.assert_array_equal(result.as_numpy("y"), values)


def test_json_and_binary_tensors_mix(server):
    inputs = inputs_for(triton_http, {"a": A}, binary_data=False) + inputs_for(triton_http, {"b": B})
    outputs = [triton_http.InferRequestedOutput(name, binary_data=name == "diff") for name in ("sum", "diff")]
    with triton_http.InferenceServerClient(server.http) as client:
        result = client.infer("pair", inputs, outputs=outputs)
    assert ["data" in output for output in result.get_response()["outputs"]] == [True, False]
    assert_same(result.as_numpy("sum"), A + B)
    assert_same(result.as_numpy("diff"), A - B)


@pytest.mark.parametrize("shape", [(0, 3), (700, 1000)])
def test_empty_and_large_tensors(caller, shape):
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    assert_same(caller.infer("echo_FP32", {"x": values}).as_numpy("y"), values)


def test_versions_outputs_ids_and_scheduling_parameters(caller):
    only_sum = [caller.module.InferRequestedOutput("sum")]
    result = caller.infer("pair", {"b": B, "a": A}, model_version="1", outputs=only_sum, request_id="r1", priority=1)
    assert_same(result.as_numpy("sum"), A * B)
    assert result.as_numpy("diff") is None
    response = result.get_response(as_json=True) if caller.is_grpc else result.get_response()
    assert (response["model_name"], response["model_version"], response["id"]) == ("pair", "1", "r1")
    newest = caller.infer("pair", {"a": A, "b": B}, timeout=60_000_000, parameters={"trace": "on"})
    assert_same(newest.as_numpy("sum"), A + B)


def test_classification(caller):
    outputs = [caller.module.InferRequestedOutput(name, class_count=k) for name, k in (("sum", 2), ("diff", 9))]
    result = caller.infer("pair", {"a": A, "b": B}, outputs=outputs)
    assert result.as_numpy("sum").tolist() == [
        [b"6.000000:1:green", b"3.000000:2:blue"],
        [b"12.000000:2:blue", b"10.000000:0:red"],
    ]
    assert result.as_numpy("diff")[1].tolist() == [b"8.000000:0", b"1.000000:1", b"-4.000000:2"]


def test_zipmap_is_a_score_matrix_with_labels(caller, web):
    x = {"x": np.log(np.array([[1, 3]], np.float32))}
    np.testing.assert_allclose(caller.infer("zipmap", x).as_numpy("scores"), [[0.25, 0.75]], rtol=1e-6)
    best = caller.infer("zipmap", x, outputs=[caller.module.InferRequestedOutput("scores", class_count=1)])
    assert best.as_numpy("scores").tolist() == [[b"0.750000:1:yes"]]
    assert web.get("/v2/models/zipmap").json()["outputs"][0]["labels"] == ["no", "yes"]


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_compression(caller, coding):
    values = np.arange(6000, dtype=np.int64).reshape(2, -1)
    keys = (
        ["compression_algorithm"] if caller.is_grpc else [f"{w}_compression_algorithm" for w in ("request", "response")]
    )
    assert_same(caller.infer("echo_INT64", {"x": values}, **dict.fromkeys(keys, coding)).as_numpy("y"), values)
    bomb = {"x": np.zeros((1, MAX_BODY // 8 + 1), np.int64)}
    caller.failure(lambda: caller.infer("echo_INT64", bomb, **dict.fromkeys(keys, coding)), 413, "RESOURCE_EXHAUSTED")


@pytest.mark.parametrize(
    ("model", "arrays", "cause"),
    [
        ("pair", {"a": A, "c": B}, "no input 'c'; its inputs are: a, b"),
        ("pair", {"a": A}, "needs: b"),
        ("pair", {"a": A, "b": B.astype(np.float64)}, "'b' has datatype FP64, but model 'pair' takes FP32"),
        ("pair", {"a": A, "b": B.T}, "'b' has shape [3, 2], but model 'pair' takes [-1, 3]"),
        ("pair", {"a": np.tile(A, (5, 1)), "b": np.tile(B, (5, 1))}, "<= 8"),
        ("look up", {"index": np.array([1, 77])}, "77"),
        ("echo_BYTES", {"x": np.array([[b"\xff"]], object)}, "UTF-8"),
    ],
)
def test_a_bad_request_is_told_its_cause_and_the_server_goes_on(caller, model, arrays, cause):
    assert cause in caller.failure(lambda: caller.infer(model, arrays), 400, "INVALID_ARGUMENT")
    assert_same(caller.infer("pair", {"a": A, "b": B}).as_numpy("sum"), A + B)


def test_other_failures(caller):
    pair = {"a": A, "b": B}
    assert caller.failure(lambda: caller.infer("nope", pair), 404, "NOT_FOUND").startswith("Request for unknown model")
    caller.failure(lambda: caller.infer("pair", pair, model_version="3"), 404, "NOT_FOUND")
    unknown = [caller.module.InferRequestedOutput("z")]
    assert "sum, diff" in caller.failure(lambda: caller.infer("pair", pair, outputs=unknown), 400, "INVALID_ARGUMENT")
    huge = {"x": np.zeros((1, MAX_BODY), np.uint8)}
    caller.failure(lambda: caller.infer("echo_UINT8", huge), 413, "RESOURCE_EXHAUSTED")


def test_a_vector_may_come_as_a_column(caller):
    assert caller.infer("look up", {"index": np.array([[2], [0]])}).as_numpy("value").tolist() == [30, 10]


def test_health_and_metadata(caller):
    client = caller.client
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("pair", "1")
    assert not client.is_model_ready("nope") and not client.is_model_ready("pair", "3")
    assert {"statistics", "binary_tensor_data"} <= set(caller.ask("get_server_metadata")["extensions"])
    metadata = caller.ask("get_model_metadata", "pair")
    assert (metadata["versions"], metadata["platform"]) == (["1", "2"], "onnxruntime_onnx")
    assert [(each["name"], each["datatype"], [*map(int, each["shape"])]) for each in metadata["inputs"]] == [
        ("a", "FP32", [-1, 3]),
        ("b", "FP32", [-1, 3]),
    ]
    config = caller.ask("get_model_config", "pair")
    config = config["config"] if caller.is_grpc else config
    assert (config["max_batch_size"], config["input"][0]["data_type"]) == (8, "TYPE_FP32")


def test_statistics_count_rows_and_failures(caller):
    def counts():
        (stats,) = caller.ask("get_inference_statistics", "pair", "1")["model_stats"]
        return np.array([stats.get("inference_count", 0), stats["inference_stats"]["fail"].get("count", 0)], int)

    before = counts()
    caller.infer("pair", {"a": A, "b": B}, model_version="1")
    caller.failure(lambda: caller.infer("pair", {"a": A}, model_version="1"), 400, "INVALID_ARGUMENT")
    assert (counts() - before).tolist() == [2, 1]
    assert len(caller.ask("get_inference_statistics", "pair")["model_stats"]) == 2


def test_unload_and_load(caller):
    def state():
        index = caller.ask("get_model_repository_index")
        return next(row["state"] for row in (index["models"] if caller.is_grpc else index) if row["name"] == "zipmap")

    x = {"x": np.zeros((3, 2), np.float32)}
    caller.client.unload_model("zipmap")
    assert state() == "UNAVAILABLE"
    caller.failure(lambda: caller.infer("zipmap", x), 503, "UNAVAILABLE")
    caller.client.load_model("zipmap", config='{"max_batch_size": 2}')
    caller.failure(lambda: caller.infer("zipmap", x), 400, "INVALID_ARGUMENT")
    caller.client.load_model("zipmap")
    assert state() == "READY"
    assert caller.infer("zipmap", x).as_numpy("scores").shape == (3, 2)


def test_shared_memory_and_uploads_are_refused_by_name(caller):
    client, refused = caller.client, (501, "UNIMPLEMENTED")
    assert not caller.ask("get_system_shared_memory_status")
    assert "shared memory" in caller.failure(lambda: client.register_system_shared_memory("r", "/r", 8), *refused)
    tensor = caller.module.InferInput("x", [1, 2], "FP32")
    tensor.set_shared_memory("r", 8)
    assert "shared memory" in caller.failure(lambda: client.infer("echo_FP32", [tensor]), *refused)
    upload = {"config": "{}", "files": {"file:1/model.onnx": b"x"}}
    assert "uploading" in caller.failure(lambda: client.load_model("new", **upload), *refused)
    assert "starts" in caller.failure(client.get_log_settings, *refused)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_asyncio_callers_each_get_their_own_answer(server, protocol):
    module = {"http": tritonclient.http.aio, "grpc": tritonclient.grpc.aio}[protocol]
    arrays = [np.full((1 + i % 3, 400), i, np.float32) for i in range(60)]

    async def call_all():
        async with module.InferenceServerClient(getattr(server, protocol)) as client:
            return await asyncio.gather(*(client.infer("echo_FP32", inputs_for(module, {"x": x})) for x in arrays))

    for result, sent in zip(asyncio.run(call_all()), arrays):
        assert_same(result.as_numpy("y"), sent)


def stream_replies(server, indices, count, headers=None):
    replies = queue.Queue()
    with triton_grpc.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: replies.put(error or result), headers=headers)
        for number, index in enumerate(indices):
            client.async_stream_infer("look up", inputs_for(triton_grpc, {"index": index}), request_id=str(number))
        return [replies.get(timeout=PATIENCE) for _ in range(count)]


def test_a_stream_answers_in_order_and_outlives_a_failure(server):
    indices = [np.full(300_000 if number == 0 else 1, 9 if number == 5 else number % 3) for number in range(50)]
    for number, reply in enumerate(stream_replies(server, indices, len(indices))):
        if number == 5:
            assert isinstance(reply, InferenceServerException)
            continue
        assert not isinstance(reply, Exception), str(reply)
        response = reply.get_response()
        assert response.id == str(number) and response.parameters["triton_final_response"].bool_param
        assert reply.as_numpy("value")[0] == 10 * (1 + number % 3)


def test_a_stream_can_ask_to_end_on_a_failure(server):
    good, bad = stream_replies(server, [np.array([0]), np.array([9])], 2, {"triton_grpc_error": "true"})
    assert good.as_numpy("value").tolist() == [10]
    assert bad.status() == "StatusCode.INVALID_ARGUMENT"
