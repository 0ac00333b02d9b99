"""The console, and pages from elsewhere, in Chromium."""

import json
import re
import sys
from functools import partial

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.production.support import NUMBERS, body, family, free_port, program, running, status_at
from tests.server.repository.support import scaler, write
from tests.server.support import PATIENCE, ServerProcess, save_model, wait_until

MARKUP = "<img src=x onerror=alert(1)>"
KEY = "0123456789abcdef"
pytestmark = pytest.mark.slow
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    # No name resolves but the one that a test points at this machine.
    flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
    flags.append("--host-resolver-rules=MAP rebound.example 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    chromium = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page, errors = context.new_page(), []
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        yield page
        assert errors == []


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    hostile = {f"{MARKUP}.onnx": scaler(5, x=MARKUP), "broken.onnx": scaler(1), "broken.toml": f'"{MARKUP}" = 1'}
    root = write(tmp_path_factory.mktemp("models"), NUMBERS | family(3) | hostile)
    save_model(root / "ids.onnx", "g (int64[N] x) => (int64[N] y) { y = Identity(x) }")
    with ServerProcess(root, "--no-strict-readiness", "--access-log") as server:
        yield server


def row(page, name):
    return page.locator("#models tr").filter(has_text=name).first


def try_model(page, name, text=None):
    page.get_by_role("button", name=name, exact=True).click()
    expect(page.locator("#trial-body")).to_have_value(re.compile("inputs"))
    if text:
        page.fill("#trial-body", text)
    page.get_by_role("button", name="Send").click()
    return page.locator("#trial-reply")


def test_models_sharing_and_hostile_text(page, server):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(f"{server.url}/console/")
    expect(page.locator("#status")).to_have_text("Ready")
    expect(page.locator("#figure-models")).to_have_text("7 of 8")
    expect(row(page, "broken")).to_contain_text(re.compile(f"Unavailable.*{re.escape(MARKUP)}"))

    stops = page.locator("#models tr:has(.rail.stop) button").all_text_contents()
    assert stops == ["relative0", "relative1", "relative2"]
    expect(page.locator("#figure-saved")).to_have_text("128 KiB")  # two copies of a trunk of 4 x 4096 floats

    expect(try_model(page, MARKUP)).to_contain_text("[0, 0, 0, 0]")
    assert MARKUP in page.input_value("#trial-body")
    assert page.locator("main img").count() == 0
    assert [url for url in fetched if not url.startswith(f"{server.url}/")] == []


def test_trying_a_model(page, server):
    page.goto(server.url)
    expect(try_model(page, "triple", json.dumps(body()))).to_contain_text("[3, 3, 3, 3]")
    exact = {"inputs": [{"name": "x", "datatype": "INT64", "shape": [1], "data": [2**63 - 1]}]}
    expect(try_model(page, "ids", json.dumps(exact))).to_contain_text(str(2**63 - 1))
    expect(try_model(page, "double", json.dumps(exact))).to_contain_text("FP32")
    expect(page.locator("#trial-verdict")).to_contain_text("Status 400")
    expect(try_model(page, "double", "{")).to_contain_text("JSON")


def test_traffic_shows_by_priority(page, server, web):
    page.goto(server.url)
    urgent = page.locator("#priorities tr").filter(has_text="Priority 2").locator("td")

    def shows_traffic():
        web.post(f"{server.url}/v2/models/double/infer", json=body(priority=2))
        cells = urgent.all_text_contents()
        return cells and cells[1] != "0" and cells[3].endswith("s") and page.locator("#latency path[d*=L]").count()

    wait_until(shows_traffic)
    expect(urgent.nth(1)).to_have_text("0")
    expect(urgent.nth(3)).to_have_text("–")


def test_signing_in_and_losing_the_server(page, serve, models):
    server = serve(models, env={"TRUNKLINE_API_KEY": KEY})
    page.goto(server.url)
    for key in ("wrong", KEY):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        if key != KEY:
            expect(page.get_by_text("does not know that key")).to_be_visible()
    expect(try_model(page, "double", json.dumps(body()))).to_contain_text("[2, 2, 2, 2]")
    server.stop()
    expect(page.locator("#status")).to_have_text("Unreachable")


def test_a_page_from_another_origin_cannot_drive_the_server(page, server, tmp_path):
    def statuses(operation):
        return {each["status"] for each in server.log if each.get("operation") == operation}

    site = f"127.0.0.1:{(port := free_port())}"
    with running(sys.executable, "-m", "http.server", port, "--bind", "127.0.0.1", cwd=tmp_path):
        wait_until(lambda: status_at(f"http://{site}"))
        page.goto(f"http://{site}")
        send = "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body}).then(() => {}, () => {})"
        page.evaluate(send, [f"{server.url}/v2/models/relative1/infer", json.dumps(body())])
        page.evaluate("url => { new Image().src = url }", f"{server.url}/v2/models/double,triple")
        for operation in ("POST /v2/models/relative1/infer", "GET /v2/models/double,triple"):
            assert wait_until(partial(statuses, operation)) == {403}

    page.goto(server.url.replace("127.0.0.1", "rebound.example"))
    expect(page.get_by_role("alert")).to_contain_text("--allowed-hosts")
    assert page.evaluate("fetch('/v2/repository/index', {method: 'POST'}).then(reply => reply.status)") == 403


@pytest.mark.parametrize("key", ["", KEY])
def test_the_api_docs_work_with_no_other_host(page, serve, models, key):
    server = serve(models, env={"TRUNKLINE_API_KEY": key} if key else {})
    page.goto(f"{server.url}/docs")
    if key:
        page.get_by_role("link", name="the console").click()
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        page.get_by_role("link", name="API", exact=True).click()
    page.locator('[data-path="/v2/models/double/infer"]').click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text('"model_name": "double"')
