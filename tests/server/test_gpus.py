"""How the server chooses providers, steers them, and reports on GPUs."""

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.support import save_model, wait_until
from trunkline_server.repository.providers import CUDA, why_no_gpu
from trunkline_server.telemetry.gpus import gpu_families

OPENVINO = "OpenVINOExecutionProvider"
SQUARE = "g (float[n, 2] x) => (float[n, 2] y) { y = Mul(x, x) }"
REQUEST = {"inputs": [{"name": "x", "shape": [1, 2], "datatype": "FP32", "data": [2, 3]}]}


def infer(server):
    return httpx.post(f"{server.url}/v2/models/square/infer", json=REQUEST, timeout=120)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (f'providers = ["{CUDA}"]\ngpu = 99', f"{CUDA} cannot start"),
        (
            f'providers = ["{OPENVINO}"]\nprovider_options.{OPENVINO}.device_type = "ABACUS"',
            "ABACUS",
        ),
    ],
)
def test_a_named_provider_that_cannot_start_fails_the_load(serve, tmp_path, config, reason):
    save_model(tmp_path / "square" / "model.onnx", SQUARE)
    (tmp_path / "square" / "model.toml").write_text(config)
    server = serve(tmp_path, wait_ready=False)
    wait_until(lambda: any(reason in str(record) for record in server.log), "the reason")
    assert infer(server).status_code != 200


def test_tritons_gpu_instances_run_on_whatever_there_is(serve, tmp_path):
    save_model(tmp_path / "square" / "model.onnx", SQUARE)
    (tmp_path / "square" / "config.pbtxt").write_text("instance_group [{ kind: KIND_GPU }]")
    server = serve(tmp_path)
    assert infer(server).json()["outputs"][0]["data"] == [4, 9]
    assert any("instance_group.kind has no effect" in str(record) for record in server.log) == bool(why_no_gpu())


@pytest.mark.gpu
def test_serving_from_a_gpu(serve, tmp_path):
    save_model(tmp_path / "square.onnx", SQUARE)
    server = serve(tmp_path, "--providers", CUDA)
    assert infer(server).json()["outputs"][0]["data"] == [4, 9]
    families = text_string_to_metric_families(httpx.get(f"http://{server.metrics}/metrics").text)
    gauges = {sample.name: sample for family in families for sample in family.samples if "gpu_uuid" in sample.labels}
    assert gauges.keys() == {family.name for family in gpu_families()} and len(gauges) == 5
    assert 0 < gauges["nv_gpu_memory_used_bytes"].value < gauges["nv_gpu_memory_total_bytes"].value
    assert 0 <= gauges["nv_gpu_utilization"].value <= 1
