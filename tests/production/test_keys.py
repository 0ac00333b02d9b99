import hashlib
import os
import queue
import socket

import grpc
import pytest
import tritonclient.grpc as triton
import tritonclient.http
from grpc_health.v1 import health_pb2, health_pb2_grpc
from openai import AuthenticationError, OpenAI
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from tests.production.support import NUMBERS, body, first_value, ones, refusal
from tests.server.cli.test_serve import failed_start
from tests.server.repository.support import scaler, write
from tests.server.support import PATIENCE, ServerProcess, wait_until
from trunkline_server.api.keys import Keys
from trunkline_server.api.rereading import SecretError
from trunkline_server.settings import ServerSettings

KEYS = {name: f"{name}-0123456789abcdef" for name in ("viewer", "web", "bulk", "operator", "brief")}
FILE = f"""
viewer = {{ key = "{KEYS["viewer"]}", role = "read" }}
web = {{ sha256 = "{hashlib.sha256(KEYS["web"].encode()).hexdigest()}" }}
bulk = {{ key = "{KEYS["bulk"]}", most_urgent_priority = 7 }}
operator = {{ key = "{KEYS["operator"]}", role = "admin" }}
"""


def bearer(name):
    return {"authorization": f"Bearer {KEYS[name]}"}


@pytest.fixture(scope="module")
def keys_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("secrets") / "keys.toml"
    path.write_bytes(("\ufeff" + FILE.replace("\n", "\r\n")).encode())
    return path


@pytest.fixture(scope="module")
def server(tmp_path_factory, keys_file):
    eager = {"eager.onnx": scaler(4), "eager.toml": "priority = 1\npriority_levels = 3"}
    root = write(tmp_path_factory.mktemp("models"), NUMBERS | eager)
    flags = ["--model-control-mode=explicit", "--load-model=*", "--access-log", "--log-level=debug"]
    with ServerProcess(root, f"--api-keys-file={keys_file}", *flags) as server:
        yield server


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.grpc) as client:
        yield client


def status_of(call, *arguments, **options):
    with pytest.raises(InferenceServerException) as caught:
        call(*arguments, **options)
    return caught.value.status().removeprefix("StatusCode.")


def test_every_http_route_but_the_probes_needs_a_key(server, web):
    paths = web.get(f"{server.url}/openapi.json", headers=bearer("viewer")).json()["paths"]
    routes = {(method, path.replace("{name}", "double")) for path, methods in paths.items() for method in methods}
    routes |= {("get", path) for path in ("/openapi.json", "/console/state", "/console/example?model=double", "/x")}
    routes |= {("get", "/v2/health/live/%2e%2e/%2e%2e/models"), ("post", "/v2/health/live")}
    statuses = {(method, path): web.request(method, server.url + path).status_code for method, path in routes}
    assert len(routes) > 20
    assert {route: status for route, status in statuses.items() if status != 401} == {
        ("get", "/v2/health/live"): 200,
        ("get", "/v2/health/ready"): 200,
    }


def test_every_grpc_call_but_the_probes_needs_a_key(server):
    service = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    answered = set()
    with grpc.insecure_channel(server.grpc) as channel:
        for method in service.methods:
            replies = channel.stream_stream(f"/{service.full_name}/{method.name}")(iter([b""]))
            try:
                list(replies)
                answered.add(method.name)
            except grpc.RpcError as error:
                assert error.code() == grpc.StatusCode.UNAUTHENTICATED, method.name
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
    assert answered == {"ServerLive", "ServerReady"}


def test_the_ways_to_send_a_key(server, web, client):
    url, key = f"{server.url}/v2/models/double/infer", KEYS["web"]
    for headers in ({"authorization": f"bearer  {key}"}, {"X-API-Key": key}):
        assert first_value(web.post(url, json=body(), headers=headers)) == 2
        assert client.infer("double", ones(), headers={k.lower(): v for k, v in headers.items()}).as_numpy("y").all()
    for wrong in (f"Bearer {key[:-1]}", "Bearer", f"Basic {key}", f"Bearer {hashlib.sha256(key.encode()).hexdigest()}"):
        reply = web.post(url, json=body(), headers={"authorization": wrong})
        assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
    with tritonclient.http.InferenceServerClient(server.http) as stock:
        assert stock.is_model_ready("double", headers=bearer("viewer"))
    assert OpenAI(base_url=f"{server.url}/v1", api_key=key).models.list().data == []
    with pytest.raises(AuthenticationError):
        OpenAI(base_url=f"{server.url}/v1", api_key="wrong").models.list()


def test_roles(server, web, client):
    def statuses(name):
        calls = [("GET", "models/double"), ("POST", "models/double/infer"), ("POST", "models/double/%69nfer")]
        calls += [("POST", "repository/models/triple/unload"), ("POST", "repository/any/models/triple/lo%61d/")]
        send = web.request
        return [
            send(verb, f"{server.url}/v2/{to}", json=body(), headers=bearer(name)).status_code for verb, to in calls
        ]

    assert statuses("viewer") == [200, 403, 403, 403, 403]
    assert statuses("web") == [200, 200, 200, 403, 403]
    assert statuses("operator") == [200] * 5
    assert client.get_model_metadata("double", headers=bearer("viewer")).name == "double"
    assert status_of(client.infer, "double", ones(), headers=bearer("viewer")) == "PERMISSION_DENIED"
    assert status_of(client.unload_model, "triple", headers=bearer("web")) == "PERMISSION_DENIED"
    client.load_model("triple", headers=bearer("operator"))


def test_a_key_never_runs_above_its_priority(server, web, client):
    def send(model, **parameters):
        return web.post(f"{server.url}/v2/models/{model}/infer", json=body(**parameters), headers=bearer("bulk"))

    assert "its most urgent is 7" in refusal(send("double", priority=6), 403)
    assert status_of(client.infer, "double", ones(), priority=1, headers=bearer("bulk")) == "PERMISSION_DENIED"
    assert first_value(send("double", priority=7)) == 2
    # Neither the model's urgent default, nor a level so high that it falls back to that default, lifts the cap.
    assert first_value(send("eager")) == first_value(send("eager", priority=9)) == 4
    levels = web.get(f"{server.url}/console/state", headers=bearer("viewer")).json()["levels"]
    assert [(each["priority"], each["requests"]) for each in levels if each["model"] == "eager"] == [("7", 2)]


def test_a_strangers_large_body_is_refused_before_it_is_sent(server):
    with socket.create_connection(server.http.split(":"), PATIENCE) as caller:
        caller.sendall(b"POST /v2/models/double/infer HTTP/1.1\r\nContent-Length: 50000000\r\n\r\n")
        assert caller.recv(4096).startswith(b"HTTP/1.1 401")


def test_keys_come_and_go_without_a_restart(server, web, client, keys_file):
    def replace(text):
        keys_file.with_suffix(".new").write_text(text)
        os.replace(keys_file.with_suffix(".new"), keys_file)

    def is_known(name):
        return web.get(f"{server.url}/v2", headers=bearer(name)).is_success

    replace(FILE + f'brief = {{ key = "{KEYS["brief"]}" }}')
    wait_until(lambda: is_known("brief"))
    replies = queue.Queue()
    client.start_stream(lambda result, error: replies.put(error), headers=bearer("brief"))
    client.async_stream_infer("double", ones())
    assert replies.get(timeout=PATIENCE) is None

    replace("not toml")
    wait_until(lambda: is_known("brief") and any("stays in use" in record["message"] for record in server.log))
    replace(FILE)
    wait_until(lambda: not is_known("brief"))
    client.async_stream_infer("double", ones())
    assert "UNAUTHENTICATED" in str(replies.get(timeout=PATIENCE))
    assert not any(key in str(server.log) for key in KEYS.values())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('a = { key = "hunter2" }', "at least 16"),
        ('a = { key = "hunter2-0123456789", rol = "read" }', "a.rol: unknown setting"),
        ('a = { role = "read" }', "either 'key' or 'sha256'"),
        ('a = { key = "hunter2-0123456789" }\nb = { key = "hunter2-0123456789" }', "'a' and 'b' have the same key"),
    ],
)
def test_a_bad_keys_file_is_explained_without_quoting_it(tmp_path, text, cause):
    (path := tmp_path / "keys.toml").write_text(text)
    with pytest.raises(SecretError, match=cause) as caught:
        Keys(ServerSettings(api_keys_file=path))
    assert "hunter2" not in str(caught.value)


def test_a_missing_keys_file_stops_the_server(models):
    assert "cannot use the API keys in absent.toml" in failed_start(models, "--api-keys-file=absent.toml")


def test_workers_share_one_key_from_the_environment_and_one_health(serve, web, models):
    server = serve(models, "--workers=2", env={"TRUNKLINE_API_KEY": KEYS["web"] + "\n"})
    url, anew = f"{server.url}/v2/models/double/infer", {"connection": "close"}
    assert {web.post(url, json=body(), headers=anew).status_code for _ in range(10)} == {401}
    assert {first_value(web.post(url, json=body(), headers=anew | bearer("web"))) for _ in range(10)} == {2}
    levels = web.get(f"{server.url}/console/state", headers=bearer("web")).json()["levels"]
    assert sum(level["requests"] for level in levels) == 10
    for probe in ("live", "ready"):
        assert web.get(f"http://{server.metrics}/v2/health/{probe}").json() == {probe: True}
