"""Requests as people write them, and as they get them wrong."""

import codecs
import gzip
import json
import re

import numpy as np
import pytest

from tests.server.api.models import echo_body

ECHO = "/v2/models/echo_FP32/infer"
CLEAN = json.dumps(echo_body("FP32", [1.0, 2.0, 3.5, 4.0], [2, 2]))


def error_of(reply, status=400):
    assert (reply.status_code, reply.headers["content-type"]) == (status, "application/json")
    assert list(reply.json()) == ["error"]
    return reply.json()["error"]


@pytest.mark.parametrize(
    "body",
    [
        CLEAN,
        CLEAN.replace("[1.0, 2.0, 3.5, 4.0]", "[[1, 2], [3.5, 4e0]]"),
        CLEAN.replace("[2, 2]", "[2, 2.0]")[:-1] + ', "parameters": {"priority": 1.0}}',
        codecs.BOM_UTF8 + CLEAN.encode(),
        json.dumps(json.loads(CLEAN), indent=2, sort_keys=True).replace("\n", "\r\n") + "\r\n",
        json.dumps(json.loads(CLEAN) | {"model_name": "x", "id": None, "parameters": None, "outputs": None}),
        json.dumps(json.loads(CLEAN) | {"parameters": {"content_type": "np"}, "outputs": []}),
        json.dumps(json.loads(CLEAN) | {"parameters": dict.fromkeys(["priority", "timeout", "binary_data_output"])}),
        CLEAN.replace('"data"', '"parameters": {"binary_data_size": null, "shared_memory_region": null}, "data"'),
    ],
)
@pytest.mark.parametrize("headers", [{}, {"content-type": "application/x-www-form-urlencoded"}])
def test_spellings_of_one_request(web, body, headers):
    assert web.post(ECHO, content=body, headers=headers).json() == {
        "model_name": "echo_FP32",
        "model_version": "1",
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [2, 2], "data": [1.0, 2.0, 3.5, 4.0]}],
    }


def test_names_and_ids_stay_text_in_a_reply(web):
    body = echo_body("BYTES", ["%b\0"], id='%s"\0')
    reply = web.post("/v2/models/100%25d/infer", json=body).json()
    assert (reply["model_name"], reply["id"]) == ("100%d", body["id"])
    assert reply["outputs"] == [{"name": "%b", "datatype": "BYTES", "shape": [1, 1], "data": ["%b\0"]}]


def test_non_finite_floats_have_one_form_in_replies(web):
    body = CLEAN.replace("[1.0, 2.0, 3.5, 4.0]", '[null, NaN, -Infinity, "Infinity"]')
    assert web.post(ECHO, content=body).json()["outputs"][0]["data"] == ["NaN", "NaN", "-Infinity", "Infinity"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("", "not valid JSON"),
        (CLEAN[:-2], "not valid JSON"),
        ("[]", "'inputs'"),
        ("[" * 100_000, "JSON"),
        ("[NaN," + "[" * 100_000, "nested too deeply"),
        ('{"inputs": [1]}', "must be an object"),
        (CLEAN.replace("FP32", "float32"), "datatype 'float32'; use one of BOOL"),
        (CLEAN.replace("[2, 2]", "[-1, 2]"), "non-negative"),
        (CLEAN.replace("[2, 2]", "[2.0, 2.5]"), "non-negative integers"),
        (CLEAN.replace("[2, 2]", "[2, Infinity]"), "non-negative integers"),
        (CLEAN.replace("[2, 2]", "[2, 3]"), "has 4 elements, but its shape [2, 3] needs 6"),
        (CLEAN.replace("[2, 2]", "[1000000, 1000000]"), "has 4 elements"),
        (CLEAN.replace("[2, 2]", f"[0, {2**63}]"), "too large"),
        (CLEAN.replace("[2, 2]", str([1] * 33)), "more than 32 dimensions"),
        (CLEAN.replace('"data"', '"values"'), "no 'data'"),
        (CLEAN.replace("3.5", "[" * 40 + "3.5" + "]" * 40), "nested more than 32"),
        (CLEAN.replace("3.5", '"3.5"'), "element 2 of input 'x' is '3.5'"),
        (json.dumps({"inputs": json.loads(CLEAN)["inputs"] * 2}), "more than once"),
        (CLEAN[:-1] + ', "outputs": [{"name": "y"}, {"name": "y"}]}', "more than once"),
        (CLEAN[:-1] + ', "outputs": ["y"]}', "list of objects"),
        (CLEAN[:-1] + ', "parameters": {"priority": -1}}', "'priority' must be a non-negative integer"),
        (CLEAN[:-1] + ', "id": "\\ud800", "x": NaN}', "not valid JSON"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_malformed_request_is_told_its_cause(web, body, cause):
    assert cause in error_of(web.post(ECHO, content=body))


def binary_call(web, size, blob, json_length=None):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "parameters": {"binary_data_size": size}}
    head = json.dumps({"inputs": [tensor]}).encode()
    headers = {"Inference-Header-Content-Length": json_length or str(len(head))}
    return web.post(ECHO, content=head + blob, headers=headers)


def test_binary_sizes_must_add_up(web):
    assert binary_call(web, 8, bytes(8)).status_code == 200
    assert "only 4 bytes are left" in error_of(binary_call(web, 8, bytes(4)))
    assert "ends with 4 bytes" in error_of(binary_call(web, 8, bytes(12)))
    assert "needs 8" in error_of(binary_call(web, 12, bytes(12)))
    for length in ("9999", "-1", "ten"):
        assert "Inference-Header-Content-Length" in error_of(binary_call(web, 8, bytes(8), length))


def test_a_body_that_is_only_a_tensor(web):
    values, headers = np.arange(5, dtype=np.float32).tobytes(), {"Inference-Header-Content-Length": "0"}
    reply = web.post(ECHO, content=values, headers=headers)
    split = int(reply.headers["Inference-Header-Content-Length"])
    assert json.loads(reply.content[:split])["outputs"][0]["shape"] == [1, 5]
    assert reply.content[split:] == values
    assert "one input" in error_of(web.post("/v2/models/pair/infer", content=values, headers=headers))


def test_long_json_both_ways(web):
    values = np.random.default_rng(0).standard_normal((30, 1001), np.float32)
    values[7, 7] = np.inf
    reply = web.post(ECHO, content=json.dumps(echo_body("FP32", values.tolist(), values.shape)))
    assert reply.headers["content-encoding"] == "gzip"
    np.testing.assert_array_equal(np.array(reply.json()["outputs"][0]["data"], np.float32), values.ravel())


def test_content_codings(web):
    def send(body, coding):
        return web.post(ECHO, content=body, headers={"content-encoding": coding})

    packed = gzip.compress(CLEAN.encode())
    assert send(packed, "GZIP").status_code == send(CLEAN, "identity").status_code == 200
    assert "whole gzip stream" in error_of(send(packed[:-5], "gzip"))
    assert "not valid deflate" in error_of(send(CLEAN, "deflate"))
    assert "'br'" in error_of(send(packed, "br"), 501)
    refused = web.post(ECHO, json=echo_body("FP32", [0] * 999), headers={"accept-encoding": "gzip;q=0, br"})
    assert "content-encoding" not in refused.headers


def test_routing_errors_have_the_protocols_form(web):
    assert "/nowhere" in error_of(web.get("/nowhere"), 404)
    error_of(web.get(ECHO), 405)
    assert "ready" in error_of(web.post("/v2/repository/index", json={"ready": "perhaps"}))


def test_fastapis_own_infer_route_agrees_with_the_short_cut(web):
    assert web.post(ECHO + "//", content=CLEAN).json() == web.post(ECHO, content=CLEAN).json()


def test_what_kserve_reads(web):
    assert web.get("/v2/health/live").json() == {"live": True}
    assert web.get("/v2/health/ready/").json() == {"ready": True}
    assert "pair" in web.get("/v2/models").json()["models"]
    assert web.head("/v2/health/live").status_code == 200


def test_what_perf_analyzer_reads(web):
    ones = [{"name": name, "datatype": "FP32", "shape": [1, 3], "data": [1, 1, 1]} for name in "ab"]
    assert web.post("/v2/models/pair/infer", json={"inputs": ones}).status_code == 200
    metadata, config = web.get("/v2/models/pair").json(), web.get("/v2/models/pair/config").json()
    assert type(config["max_batch_size"]) is int and config["platform"] != "ensemble"
    for side in ("input", "output"):
        for described, configured in zip(metadata[f"{side}s"], config[side], strict=True):
            assert (described["name"], described["shape"]) == (configured["name"], [-1, *configured["dims"]])
            assert configured["is_shape_tensor"] is False
    assert [each["optional"] for each in config["input"]] == [False, False]
    assert "decoupled" in config.get("model_transaction_policy", ["decoupled"])
    assert "enable" in config.get("response_cache", ["enable"])

    (stats,) = web.get("/v2/models/pair/versions/2/stats").json()["model_stats"]
    assert (stats["name"], stats["version"]) == ("pair", "2")
    phases = ["compute_input", "compute_infer", "compute_output"]
    pairs = [stats["inference_stats"][key] for key in ["success", "queue", *phases, "cache_hit", "cache_miss"]]
    pairs += [batch[phase] for batch in stats["batch_stats"] for phase in phases]
    numbers = [
        stats["inference_count"],
        stats["execution_count"],
        *(pair[k] for pair in pairs for k in ("count", "ns")),
    ]
    assert {type(number) for number in numbers} == {int}
    assert stats in web.get("/v2/models/stats").json()["model_stats"]


def test_the_docs_have_a_working_example_for_each_model(web):
    assets = re.findall(r'(?:src|href)="(.+?)"', web.get("/docs").text)
    assert assets and all(web.get(f"/{asset}").status_code == 200 for asset in assets)
    paths = web.get("/openapi.json").json()["paths"]
    examples = {path: entry["post"] for path, entry in paths.items() if path.endswith("/infer") and "{" not in path}
    assert len(examples) == len(web.get("/v2/models").json()["models"])
    for path, operation in examples.items():
        example = operation["requestBody"]["content"]["application/json"]["example"]
        assert web.post(path, json=example).status_code == 200, path


def test_the_metrics_port(server, web):
    assert web.post(ECHO, content=CLEAN).status_code == 200
    assert 'nv_inference_request_success{model="echo_FP32"' in web.get(f"http://{server.metrics}/metrics").text
    error_of(web.get(f"http://{server.metrics}/v2"), 404)
