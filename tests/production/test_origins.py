"""The headers here are those that browsers send; test_console.py has a real browser send them."""

import pytest

from tests.production.support import body, first_value, refusal
from trunkline_server.api.http.origins import Origins
from trunkline_server.errors import Forbidden
from trunkline_server.settings import ServerSettings

BROWSER = {"user-agent": "Mozilla/5.0"}
NETWORK = {"host": "0.0.0.0"}
INVITING = {"allowed_origins": ["https://App.example/"]}


@pytest.mark.parametrize(
    ("settings", "headers", "allowed"),
    [
        ({}, {}, True),
        ({}, {"host": "LOCALHOST.:8000"}, True),
        ({}, {"host": "[::1]:8000", "origin": "http://[::1]:8000"}, True),
        ({}, {"host": "localhost:8000", "origin": "http://localhost:8001"}, False),
        ({}, {"host": "localhost:8000", "origin": "null"}, False),
        ({}, {"origin": "null"}, False),
        ({}, {"host": "localhost", "sec-fetch-site": "cross-site"}, False),
        ({}, {"host": "localhost", "sec-fetch-site": "same-site"}, False),
        ({}, {"host": "localhost", "sec-fetch-site": "none"}, True),
        ({}, {"host": "127.0.0.1", "origin": "https://proxy.example", "sec-fetch-site": "same-origin"}, True),
        ({}, {"host": "rebound.example"}, False),
        ({}, {"host": "localhost.rebound.example"}, False),
        ({}, {"host": "127.0.0.1.rebound.example"}, False),
        (NETWORK, {"host": "trunkline.default.svc:8000"}, True),
        (NETWORK, {"host": "rebound.example", **BROWSER}, False),
        (NETWORK, {"host": "rebound.example", "origin": "http://rebound.example"}, False),
        (NETWORK | {"allowed_hosts": ["*.corp.example:8000"]}, {"host": "ml.corp.example", **BROWSER}, True),
        (NETWORK | {"allowed_hosts": ["*.corp.example"]}, {"host": "rebound.example"}, False),
        ({"api_key": "0123456789abcdef"}, {"host": "any.example", **BROWSER}, True),
        (INVITING, {"host": "localhost", "origin": "https://app.example", "sec-fetch-site": "cross-site"}, True),
        (INVITING, {"host": "localhost", "origin": "https://app.example.net"}, False),
    ],
)
def test_who_is_let_in(settings, headers, allowed):
    settings = ServerSettings(**settings)
    origins = Origins(settings, secured=settings.has_keys)
    headers = {name.encode(): value.encode() for name, value in headers.items()}
    if allowed:
        origins.check(headers)
    else:
        assert not origins.is_plain(headers)
        with pytest.raises(Forbidden):
            origins.check(headers)


def test_on_a_real_server(serve, models, web):
    server = serve(models, "--allowed-origins=https://app.example")
    url = f"{server.url}/v2/models/double/infer"
    foreign = web.post(url, json=body(), headers={"origin": "https://other.example"})
    assert "--allowed-origins" in refusal(foreign, 403)
    assert "access-control-allow-origin" not in foreign.headers
    for target in (f"{server.url}/v2/models", f"http://{server.metrics}/metrics"):
        assert "--allowed-hosts" in refusal(web.get(target, headers={"host": "rebound.example"}), 403)
    assert web.get(f"{server.url}/v2/health/ready", headers={"host": "balancer.example"}).is_success

    invited = {"origin": "https://app.example"}
    assert "authorization" in web.options(url, headers=invited).headers["access-control-allow-headers"]
    answer = web.post(url, json=body(), headers=invited)
    assert (first_value(answer), answer.headers["access-control-allow-origin"]) == (2, "https://app.example")
    assert "not allowed" in refusal(web.post(f"{server.url}/v2/repository/models/double/unload"), 503)
