import json

import numpy as np
import pytest
from google.protobuf import json_format
from onnx import TensorProto, helper
from safetensors.numpy import save
from tritonclient.grpc import model_config_pb2

from tests.server.repository.support import model_of, scaler, tensor
from trunkline_server.errors import InvalidRequest
from trunkline_server.scheduler import LevelPolicy

PBTXT = """
name: "m"  # as people write it
platform: "onnxruntime_onnx"
max_batch_size: 8
input [ { name: "x", data_type: TYPE_FP32, dims: [ 2, 2 ], reshape: { shape: [ 4 ] } } ]
output [ { name: "y" data_type: TYPE_FP32 dims: [ 4 ] label_filename: "labels.txt" } ]
dynamic_batching {
  priority_levels: 3
  default_priority_level: 2
  default_queue_policy { default_timeout_microseconds: 5000000 max_queue_size: 9 allow_timeout_override: true }
  priority_queue_policy { key: 3 value { timeout_action: DELAY } }
}
parameters { key: "intra_op_thread_count" value: { string_value: "1" } }
metric_tags { key: "team" value: "search" }
"""
TOML = """
max_batch_size = 8
batching = "wanted"
priority_levels = 3
priority = 2
threads = 1
serve_outputs = ["y"]
metric_tags = { team = "search" }
queue = { timeout_secs = 5, max_size = 9 }
queue_by_priority.3 = { on_timeout = "delay", allow_timeout_override = false }
inputs.x = { datatype = "FP32", shape = [-1, 2, 2], reshape = [-1, 4] }
outputs.y = { datatype = "FP32", shape = [-1, 4], labels_file = "labels.txt" }
"""


def as_windows_saves_it(text):
    return "\ufeff" + text.replace("\n", "\r\n")


@pytest.mark.parametrize("saved", [str, as_windows_saves_it])
def test_both_dialects_give_the_same_settings(serve, saved):
    files = {"m/config.pbtxt": saved(PBTXT), "t/model.toml": saved(TOML)}
    for name in "mt":
        files |= {f"{name}/1/model.onnx": scaler(2), f"{name}/labels.txt": saved("a\n a\n\n \n\n")}
    served = serve(files)
    model = served.repository.get("m")
    assert model.config == served.repository.get("t").config
    assert model.warnings == ()
    assert model.inputs["x"].shape == (-1, 2, 2)
    assert model.outputs["y"].labels == ("a", " a", "", " ")
    policy = model.lane.policy
    assert (policy.default_priority, policy.priority_levels, policy.threads, policy.max_batch_rows) == (2, 3, 1, 8)
    assert (policy.level(1), policy.level(3)) == (LevelPolicy(5.0, True, False, 9), LevelPolicy(0.0, False, True, 0))

    x = np.arange(12, dtype=np.float32).reshape(3, 2, 2)
    np.testing.assert_array_equal(served.infer("m", x=x)["y"], 2 * x.reshape(3, 4))
    with pytest.raises(InvalidRequest, match="batch-size must be <= 8"):
        served.infer("m", x=np.ones((9, 2, 2), np.float32))


def test_reshape_to_and_from_one_scalar_a_row(serve):
    config = """max_batch_size: 4
        input { name: "x" data_type: TYPE_FP32 dims: 1 reshape { shape: [] } }
        output { name: "y" data_type: TYPE_FP32 dims: 1 reshape {} }"""
    negate = model_of([helper.make_node("Neg", ["x"], ["y"])], [tensor("x", ["n"])], [tensor("y", ["n"])])
    served = serve({"m/config.pbtxt": config, "m/1/model.onnx": negate})
    assert served.infer("m", x=np.float32([[1], [2]]))["y"].tolist() == [[-1], [-2]]


def test_model_toml_adds_to_config_pbtxt(serve):
    toml = 'batching = "vouch"\npacking = false\noutputs.y.labels = ["p", "q"]'
    pbtxt = 'max_batch_size: 8 output { name: "y" data_type: TYPE_FP32 dims: 4 }'
    model = serve({"m/config.pbtxt": pbtxt, "m/model.toml": toml, "m/1/model.onnx": scaler(1)}).repository.get("m")
    assert (model.lane.policy.batching, model.lane.policy.packing, model.config.max_batch_size) == ("vouch", False, 8)
    assert (model.config.outputs["y"].shape, model.outputs["y"].labels) == ((-1, 4), ("p", "q"))


def test_a_lone_file_has_its_settings_beside_it(serve):
    assert not serve({"m.onnx": scaler(1), "m.toml": 'batching = "off"'}).repository.get("m").lane.batched


def test_listing_outputs_in_config_pbtxt_hides_the_others(serve):
    nodes = [helper.make_node("Neg", ["x"], ["y"]), helper.make_node("Abs", ["x"], ["z"])]
    two = model_of(nodes, [tensor("x", [1])], [tensor("y", [1]), tensor("z", [1])])
    served = serve({"m/config.pbtxt": 'output { name: "z" data_type: TYPE_FP32 dims: 1 }', "m/1/model.onnx": two})
    assert list(served.infer("m", x=np.float32([-1]))) == ["z"]


@pytest.mark.parametrize(
    ("text", "field"),
    [
        ("dynamic_batching { max_queue_delay_microseconds: 100 }", "dynamic_batching.max_queue_delay_microseconds"),
        ("dynamic_batching { preferred_batch_size: [4] }", "dynamic_batching.preferred_batch_size"),
        ("instance_group [{ count: 2 kind: KIND_CPU }]", "instance_group.count"),
        ("optimization { graph { level: 1 } }", "optimization"),
        ("response_cache { enable: true }", "response_cache.enable"),
        ('parameters { key: "enable_mem_arena" value { string_value: "0" } }', "parameters.enable_mem_arena"),
        ('name: "other"', "name"),
    ],
)
def test_a_field_without_effect_is_reported(serve, caplog, text, field):
    served = serve({"m/config.pbtxt": text, "m/1/model.onnx": scaler(2)})
    assert served.factor("m") == 2
    (warning,) = served.repository.get("m").warnings
    assert warning.startswith(f"config.pbtxt: {field} has no effect")
    assert warning in caplog.messages


@pytest.mark.parametrize("file", ["config.pbtxt", "model.toml"])
def test_an_empty_file_is_reported(serve, file):
    served = serve({f"m/{file}": "", "m/1/model.onnx": scaler(2)})
    assert served.repository.get("m").warnings == (f"{file} is empty, so it sets nothing",)


@pytest.mark.parametrize(
    ("file", "text", "reason"),
    [
        ("config.pbtxt", 'backend: "python"', "'python' backend is not supported; export"),
        ("config.pbtxt", 'platform: "tensorrt_plan"', "'tensorrt_plan' backend"),
        ("config.pbtxt", "sequence_batching {}", "sequence_batching is not supported; pass the state"),
        ("config.pbtxt", 'input { name: "x" allow_ragged_batch: true }', "allow_ragged_batch is not supported"),
        ("config.pbtxt", "model_transaction_policy { decoupled: true }", "decoupled is not supported"),
        (
            "config.pbtxt",
            "\nmax_batch_sise: 4",
            '2:1 : Message type "inference.ModelConfig" has no field named "max_batch_sise"',
        ),
        ("config.pbtxt", 'input { name: "x" data_type: TYPE_FP16 }', "FP32 in the model but FP16"),
        ("config.pbtxt", 'input { name: "x" dims: [4] }', "shape [-1, 4] in the model but [4]"),
        ("config.pbtxt", 'input { name: "X" }', "names input 'X', but the model has 'x'"),
        ("config.pbtxt", 'input { name: "x" dims: [-1, 5] reshape { shape: [-1, 4] } }', "cannot be reshaped"),
        ("config.pbtxt", 'output { name: "y" label_filename: "none.txt" }', "'none.txt' is missing"),
        ("config.pbtxt", 'default_model_filename: "../../x.onnx"', "leads outside"),
        ("config.pbtxt", "dynamic_batching { priority_levels: 2 default_priority_level: 3 }", "between 1 and"),
        ("model.toml", "batchng = 'off'", "model.toml: batchng: unknown setting"),
        ("model.toml", "batching = 'Off.'", "'off' or 'vouch', not 'Off.'"),
        ("model.toml", "threads = -1", "threads: Input should be greater"),
        ("model.toml", "threads =\n", "line 1"),
        ("model.toml", "threads = 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_what_cannot_be_honoured_fails_the_model(serve, file, text, reason):
    assert reason in serve({f"m/{file}": text, "m/1/model.onnx": scaler(1)}).failure("m")


def test_a_batch_size_needs_a_batch_axis(serve):
    served = serve({"m/config.pbtxt": "max_batch_size: 4", "m/1/model.onnx": scaler(1, batch=1)})
    assert "needs a free first axis" in served.failure("m")


@pytest.mark.parametrize(
    ("config", "batch", "dims"),
    [("", 2**31 - 1, [4]), ("max_batch_size: 8", 8, [4]), ('input { name: "x" dims: [-1, 4] }', 0, [-1, 4])],
)
def test_the_reported_configuration_is_tritons_and_loads_again(serve, config, batch, dims):
    files = {"m/config.pbtxt": config, "m/1/model.onnx": scaler(2)}
    served = serve(files, model_control_mode="explicit", load_model=["*"])
    view = served.repository.get("m").triton_config()
    message = json_format.ParseDict(view, model_config_pb2.ModelConfig())
    assert (message.max_batch_size, list(message.input[0].dims), list(message.output[0].dims)) == (batch, dims, dims)
    served.run(served.repository.load("m", json.dumps(view)))
    assert served.repository.get("m").triton_config()["input"] == view["input"]


@pytest.mark.parametrize(("index", "loads"), [(2, True), (3, False)])
def test_warm_up_runs_the_configured_data(serve, index, loads):
    lookup = model_of(
        [helper.make_node("Gather", ["table", "i"], ["y"])],
        [tensor("i", ["n", 1], TensorProto.INT64)],
        [tensor("y", ["n", 1])],
        {"table": np.float32([1, 2, 3])},
    )
    config = """max_batch_size: 4 model_warmup { batch_size: 3
        inputs { key: "i" value { data_type: TYPE_INT64 dims: 1 input_data_file: "row" } } }"""
    served = serve({"m/config.pbtxt": config, "m/1/model.onnx": lookup, "m/warmup/row": np.int64([index]).tobytes()})
    assert served.repository.ready == loads
    if loads:
        assert served.repository.get("m").stats.executions == 0
    else:
        assert "warm-up failed" in served.failure("m")


def test_models_take_shared_tensors_from_a_safetensors_file(serve, root):
    def shared(factor):
        return save({"w": np.eye(64, dtype=np.float32) * factor, "other": np.eye(64, dtype=np.float32) * 9})

    served = serve(
        {
            "shared.safetensors": shared(5),
            **{f"{name}/model.onnx": scaler(index, width=64) for index, name in enumerate("abcd")},
            **{f"{name}/model.toml": 'shared_tensors = [{ file = "../shared.safetensors" }]' for name in "ab"},
            "c/model.toml": 'shared_tensors = [{ file = "../shared.safetensors", names = { w = "other" } }]',
            "d/model.toml": 'shared_tensors = [{ file = "../shared.safetensors", names = { typo = "w" } }]',
        }
    )
    assert [served.factor(name, width=64) for name in "abc"] == [5, 5, 9]
    assert "no initializer 'typo'" in served.failure("d")
    a, b, _ = served.metrics.sharing().models
    assert a.shares_with["b", "1"] == b.logical_bytes > 0

    (root / "shared.safetensors").write_bytes(shared(6))
    served.poll()
    assert [served.factor(name, width=64) for name in "ab"] == [6, 6]
