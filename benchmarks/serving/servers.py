"""Starts Trunkline or one of its peers on a set of ONNX files, and stops it again."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import urllib.request
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import onnx
import psutil
from tritonclient.utils import np_to_triton_dtype

from benchmarks.models import CACHE

PACKAGES = {
    "triton": ["nvidia-pytriton==0.7.0"],
    "mlserver": ["mlserver==1.7.1", "uvloop==0.21.0", "httptools"],
    "kserve": ["kserve==0.21.0"],
}
PLAIN_BATCHING = "max_batch_size: 32 dynamic_batching {}"
PRIORITIES = """
    max_batch_size: 256
    dynamic_batching {
      priority_levels: 9 default_priority_level: 5
      default_queue_policy { default_timeout_microseconds: 600000000 allow_timeout_override: true }
    }
"""
START_SECONDS = 120
STOP_SECONDS = 10


@dataclass(frozen=True)
class Server:
    url: str
    grpc_address: str
    process: subprocess.Popen

    def processes(self) -> list[psutil.Process]:
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def resident_mebibytes(self) -> float:
        return sum(process.memory_info().rss for process in self.processes()) / 2**20

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes())


@contextlib.contextmanager
def trunkline(models: Mapping[str, Path], threads: int, flags: Sequence[str] = ()) -> Iterator[Server]:
    """With no configuration but the thread count and `flags`. Metrics are on."""
    with tempfile.TemporaryDirectory() as repository:
        for name, path in models.items():
            shutil.copyfile(path, Path(repository, f"{name}.onnx"))
        command = [sys.executable, "-m", "trunkline_server.cli", "serve", repository, "--threads", str(threads)]
        with _running([*command, *flags, "--metrics-port", "0"], {}, models) as server:
            yield server


@contextlib.contextmanager
def triton(
    models: Mapping[str, Path], threads: int, instances: int = 1, batching: str = PRIORITIES
) -> Iterator[Server]:
    """ONNX Runtime in Triton's Python backend, the one backend that a package ships."""
    environment = _environment("triton")
    (packages,) = environment.glob("lib/python*/site-packages")
    home = packages / "pytriton/tritonserver"
    with tempfile.TemporaryDirectory() as scratch:
        backend, repository = Path(scratch, "backends/python"), Path(scratch, "models")
        shutil.copytree(home / "backends/python", backend)
        stub = home / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
        shutil.copy(stub, backend)
        for name, path in models.items():
            (repository / name / "1").mkdir(parents=True)
            shutil.copy(Path(__file__).with_name("triton_model.py"), repository / name / "1/model.py")
            (repository / name / "config.pbtxt").write_text(
                _triton_config(path, threads // instances, instances) + batching
            )
        command = [home / "bin/tritonserver", "--model-repository", repository, "--backend-directory", backend.parent]
        command += ["--http-address", "127.0.0.1", "--grpc-address", "127.0.0.1", "--allow-metrics", "false"]
        command += ["--log-info", "false", "--http-thread-count", "2", "--exit-timeout-secs", "1"]
        variables = {
            "PATH": f"{environment / 'bin'}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": f"{packages / 'nvidia_pytriton.libs'}:{sysconfig.get_config_var('LIBDIR')}",
        }
        with _running(command, variables, models) as server:
            yield server


def python_peer(name: str, models: Mapping[str, Path]) -> contextlib.AbstractContextManager[Server]:
    """MLServer or KServe, calling ONNX Runtime with one thread."""
    script = Path(__file__).with_name(f"{name}_peer.py")
    command = [_environment(name) / "bin/python", script, json.dumps(models, default=str)]
    return _running(command, {}, models)


def empty_grpc() -> contextlib.AbstractContextManager[Server]:
    """The most that grpc.aio can do: a handler that neither reads its request nor builds its reply."""
    return _running([sys.executable, Path(__file__).with_name("empty_grpc.py")], {}, ())


def _environment(peer: str) -> Path:
    """Each peer has an environment of its own, since their requirements conflict. pip cannot resolve MLServer's."""
    environment = CACHE / peer
    if not (installed := environment / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
        packages = [*PACKAGES[peer], f"onnxruntime=={version('onnxruntime')}"]
        subprocess.run([sys.executable, "-m", "uv", "pip", "install", "-q", "-p", environment, *packages], check=True)
        installed.touch()
    return environment


def _triton_config(path: Path, threads: int, instances: int) -> str:
    graph = onnx.load(path).graph

    def port(info: onnx.ValueInfoProto) -> str:
        tensor = info.type.tensor_type
        datatype = np_to_triton_dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)).replace("BYTES", "STRING")
        dims = [dim.dim_value or -1 for dim in tensor.shape.dim[1:]]
        shape = f"dims: {dims}" if dims else "dims: [1] reshape { shape: [] }"
        return f'{{ name: "{info.name}" data_type: TYPE_{datatype} {shape} }}'

    return f"""
        backend: "python"
        input [{", ".join(map(port, graph.input))}]
        output [{", ".join(map(port, graph.output))}]
        instance_group [{{ count: {instances} kind: KIND_CPU }}]
        parameters {{ key: "path" value {{ string_value: "{path}" }} }}
        parameters {{ key: "threads" value {{ string_value: "{threads}" }} }}
    """


@contextlib.contextmanager
def _running(command: Sequence[str | Path], variables: Mapping[str, str], models: Iterable[str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        http_port, grpc_port = first.getsockname()[1], second.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        arguments = [*command, "--http-port", str(http_port), "--grpc-port", str(grpc_port)]
        process = subprocess.Popen(arguments, stdout=log, stderr=log, env={**os.environ, **variables}, cwd=folder)
        try:
            server = Server(f"http://127.0.0.1:{http_port}", f"127.0.0.1:{grpc_port}", process)
            deadline = time.monotonic() + START_SECONDS
            while not _is_ready(server, grpc_port, models):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"the server did not become ready:\n{log.read()}")
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)
            process.kill()
            process.wait()


def _is_ready(server: Server, grpc_port: int, models: Iterable[str]) -> bool:
    try:
        for name in models:
            for path in (f"models/{name}", "health"):
                urllib.request.urlopen(f"{server.url}/v2/{path}/ready", timeout=5).close()
        socket.create_connection(("127.0.0.1", grpc_port), timeout=5).close()
    except OSError:
        return False
    return True
