"""A real `trunkline serve` process on free loopback ports, and small models for it."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import onnx
import onnx.parser

PATIENCE = 120  # seconds; only a failing test waits this long


def wait_until(condition, what="the condition"):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def save_model(path, text, opset=21):
    """Write a graph given in ONNX's text syntax."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    header = f'<ir_version: 10, opset_import: ["": {opset}, "ai.onnx.ml": 3]>'
    onnx.save(onnx.parser.parse_model(header + text), path)
    return path


class ServerProcess:
    """`http`, `grpc` and `metrics` are host:port; `url` is the HTTP base; `log` holds the records logged so far."""

    def __init__(self, *arguments, env=None, wait_ready=True):
        free_ports = ["--http-port", "0", "--grpc-port", "0", "--metrics-port", "0"]
        command = [sys.executable, "-m", "trunkline_server.cli", "serve", *free_ports, "--log-format", "json"]
        self.process = subprocess.Popen(
            [*command, *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | (env or {}),
        )
        self.log = []
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        try:
            addresses = self.wait_for_log("listening")
            self.http, self.grpc, self.metrics = (
                addresses.get(kind, "").rpartition("://")[2].removesuffix("/metrics")
                for kind in ("http", "grpc", "metrics")
            )
            self.url = addresses.get("http", "")
            if wait_ready:
                verdict = self.wait_for_log("ready", "serving the other models")
                assert verdict["message"] == "ready", self._text()
        except BaseException:
            self.stop()
            raise

    def _read_log(self):
        with self.process.stdout as lines:
            for line in lines:
                self.log.append(json.loads(line) if line.startswith("{") else {"message": line})

    def _text(self):
        return "\n".join(f"{record['message'].rstrip()} {record.get('exception', '')}" for record in self.log)

    def wait_for_log(self, *beginnings):
        """Return the first record whose message starts with one of `beginnings`."""

        def find():
            running = self._reader.is_alive()
            found = next((record for record in self.log if record["message"].startswith(beginnings)), None)
            assert found or running, f"the server exited:\n{self._text()}"
            return found

        return wait_until(find, f"{beginnings} in the log")

    def stop(self):
        """Send SIGTERM and return the exit code."""
        self.process.terminate()
        try:
            return self.process.wait(PATIENCE)
        finally:
            self.process.kill()
            self._reader.join(PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
