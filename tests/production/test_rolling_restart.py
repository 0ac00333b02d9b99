"""Two replicas behind HAProxy, which retries nothing, are replaced in turn under HTTP and gRPC traffic."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import tritonclient.grpc as triton

from tests.production.support import body, first_value, free_port, ones, program, running, status_at
from tests.server.support import PATIENCE, wait_until

pytestmark = pytest.mark.slow

PROXY = """
defaults
    mode http
    retries 0
    timeout connect 60s
    timeout client 60s
    timeout server 60s
    timeout check 60s
    balance roundrobin
    option httpchk GET /v2/health/ready
    default-server inter 100ms fall 1 rise 1
listen http
    bind 127.0.0.1:{front[0]}
    http-response set-header x-replica %s
    server 0 127.0.0.1:{ports[0][0]} check
    server 1 127.0.0.1:{ports[1][0]} check
listen grpc
    bind 127.0.0.1:{front[1]} proto h2
    server 0 127.0.0.1:{ports[0][1]} proto h2 check port {ports[0][0]} check-proto h1
    server 1 127.0.0.1:{ports[1][1]} proto h2 check port {ports[1][0]} check-proto h1
"""


def test_no_request_is_lost(serve, models, tmp_path):
    haproxy = program("haproxy")
    front, *ports = [(free_port(), free_port()) for _ in range(3)]
    (tmp_path / "proxy.cfg").write_text(PROXY.format(front=front, ports=ports))
    answered, done = Counter(), threading.Event()

    def start(http, grpc):
        return serve(models, f"--http-port={http}", f"--grpc-port={grpc}", "--shutdown-delay-secs=3")

    def over_http():
        with httpx.Client(base_url=f"http://127.0.0.1:{front[0]}", timeout=PATIENCE, trust_env=False) as web:
            while not done.wait(0.005):
                reply = web.post("/v2/models/double/infer", json=body())
                assert first_value(reply) == 2
                answered[reply.headers["x-replica"]] += 1

    def over_grpc():
        with triton.InferenceServerClient(f"127.0.0.1:{front[1]}", channel_args=[("grpc.enable_retries", 0)]) as client:
            while not done.wait(0.005):
                assert client.infer("triple", ones()).as_numpy("y")[0, 0] == 3
                answered["grpc"] += 1

    def wait_for_traffic_on_both():
        answered.clear()
        wait_until(lambda: min(answered[key] for key in ("0", "1", "grpc")) > 30 or any(c.done() for c in callers))

    with ThreadPoolExecutor(4) as threads:
        replicas = list(threads.map(start, *zip(*ports)))
        with running(haproxy, "-db", "-f", tmp_path / "proxy.cfg"):
            wait_until(lambda: status_at(f"http://127.0.0.1:{front[0]}/v2") == 200)
            callers = [threads.submit(caller) for caller in (over_http, over_grpc) * 2]
            try:
                for replica, own_ports in zip(replicas, ports):
                    wait_for_traffic_on_both()
                    assert replica.stop() == 0
                    start(*own_ports)
                wait_for_traffic_on_both()
            finally:
                done.set()
            for caller in callers:
                caller.result()
