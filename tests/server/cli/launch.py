"""`trunkline serve` as a real process, on free loopback ports."""

import json
import subprocess
import sys
import time

import httpx

ANY_PORTS = ["--http-port=0", "--grpc-port=0", "--metrics-port=0"]


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


class Launched:
    def __init__(self, log, *arguments):
        self.log = log
        command = [sys.executable, "-m", "trunkline_server.cli", "serve", "--log-format=json", *ANY_PORTS]
        with log.open("w") as output:
            self.process = subprocess.Popen([*command, *map(str, arguments)], stderr=output)
        # No keep-alive: every request is a new connection, which any worker may take.
        self.client = httpx.Client(headers={"Connection": "close"}, timeout=60, trust_env=False)

    def records(self, message):
        lines = self.log.read_text().split("\n")[:-1]
        return [record for record in (json.loads(s) for s in lines if s[:1] == "{") if message in record["message"]]

    def wait_for(self, message, count=1):
        eventually(lambda: len(self.records(message)) >= count or self.process.poll() is not None)
        assert len(self.records(message)) >= count, self.log.read_text()
        return self.records(message)

    def address(self, kind):
        return self.wait_for("listening")[0][kind]

    def get(self, path):
        return self.client.get(self.address("http") + path)

    def post(self, path, body=None):
        return self.client.post(self.address("http") + path, json=body)

    def infer(self, model):
        row = {"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 1, 1, 1]}
        return self.post(f"/v2/models/{model}/infer", {"inputs": [row]})

    def factor(self, model):
        reply = self.infer(model)
        assert reply.status_code == 200, reply.text
        return reply.json()["outputs"][0]["data"][0]

    def close(self):
        self.client.close()
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
