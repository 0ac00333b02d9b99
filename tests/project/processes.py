"""Running the project the way a user does: as commands, in a copy of the checkout."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import httpx

ROOT = Path(__file__).parents[2]


class Ports(NamedTuple):
    http: int
    grpc: int
    metrics: int

    def flags(self):
        return [f"--{name}-port={port}" for name, port in self._asdict().items()]


def free_ports():
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in Ports._fields]
        return Ports(*(listener.getsockname()[1] for listener in sockets))


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}\n{done.stderr}"
    return done.stdout


def copy_checkout(target):
    """A one-commit repository of the work tree as it is now, without what git ignores."""
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, target / name)
    git = ["git", "-C", target, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message", "Snapshot")
    return target


def _is_ready(ports):
    try:
        return httpx.get(f"http://127.0.0.1:{ports.http}/v2/health/ready", trust_env=False).is_success
    except httpx.TransportError:
        return False


@contextlib.contextmanager
def serving(command, ports, log, **options):
    """Start a command that serves on `ports` and wait until it is ready; pytest-timeout bounds the wait."""
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True, **options)
    try:
        while not _is_ready(ports):
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)  # the group, since make stands between us and the server
            process.wait()


def curl_infer(ports, model, request):
    """The outputs of a JSON request, by name."""
    url = f"http://127.0.0.1:{ports.http}/v2/models/{model}/infer"
    options = ["--fail-with-body", "--silent", "--noproxy", "*", "--header", "Content-Type: application/json"]
    reply = run("curl", *options, "--data-binary", "@-", url, input=json.dumps(request))
    return {output["name"]: output for output in json.loads(reply)["outputs"]}
