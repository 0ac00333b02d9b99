"""Starts Trunkline or Triton on a set of ONNX files, and stops it again."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import onnx
import psutil
from tritonclient.utils import np_to_triton_dtype

from benchmarks.models import CACHE

TRITON_PACKAGE = "nvidia-pytriton==0.7.0"
START_SECONDS = 120


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen

    def resident_mebibytes(self) -> float:
        root = psutil.Process(self.process.pid)
        return sum(process.memory_info().rss for process in (root, *root.children(recursive=True))) / 2**20


@contextlib.contextmanager
def trunkline(models: Mapping[str, Path], threads: int) -> Iterator[Server]:
    """With no configuration but the thread count."""
    with tempfile.TemporaryDirectory() as repository:
        for name, path in models.items():
            shutil.copyfile(path, Path(repository, f"{name}.onnx"))
        command = [sys.executable, "-m", "trunkline_server.cli", "serve", repository, "--threads", str(threads)]
        with _running([*command, "--grpc-port", "0", "--metrics-port", "0"], {}) as server:
            yield server


@contextlib.contextmanager
def triton(models: Mapping[str, Path], threads: int, instances: int = 1) -> Iterator[Server]:
    """ONNX Runtime in Triton's Python backend, the one backend that a package ships; batching and priorities on."""
    environment = _triton_environment()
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
            (repository / name / "config.pbtxt").write_text(_triton_config(path, threads // instances, instances))
        command = [home / "bin/tritonserver", "--model-repository", repository, "--backend-directory", backend.parent]
        command += ["--http-address", "127.0.0.1", "--allow-grpc", "false", "--allow-metrics", "false"]
        command += ["--log-info", "false", "--http-thread-count", "2", "--exit-timeout-secs", "1"]
        variables = {
            "PATH": f"{environment / 'bin'}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": f"{packages / 'nvidia_pytriton.libs'}:{sysconfig.get_config_var('LIBDIR')}",
        }
        with _running(command, variables) as server:
            yield server


def _triton_environment() -> Path:
    """An environment of its own, since Triton's package needs NumPy 1."""
    environment = CACHE / "triton"
    if not (installed := environment / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        packages = [TRITON_PACKAGE, f"onnxruntime=={version('onnxruntime')}"]
        subprocess.run([environment / "bin/pip", "install", "--quiet", "--no-compile", *packages], check=True)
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
        backend: "python" max_batch_size: 256
        input [{", ".join(map(port, graph.input))}]
        output [{", ".join(map(port, graph.output))}]
        instance_group [{{ count: {instances} kind: KIND_CPU }}]
        dynamic_batching {{
          priority_levels: 9 default_priority_level: 5
          default_queue_policy {{ default_timeout_microseconds: 600000000 allow_timeout_override: true }}
        }}
        parameters {{ key: "path" value {{ string_value: "{path}" }} }}
        parameters {{ key: "threads" value {{ string_value: "{threads}" }} }}
    """


@contextlib.contextmanager
def _running(command: Sequence[str | Path], variables: Mapping[str, str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile("w+") as log:
        arguments = [*command, "--http-port", str(port)]
        process = subprocess.Popen(arguments, stdout=log, stderr=log, env={**os.environ, **variables})
        try:
            server, deadline = Server(f"http://127.0.0.1:{port}", process), time.monotonic() + START_SECONDS
            while not _is_ready(server):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"the server did not become ready:\n{log.read()}")
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()
            process.wait()


def _is_ready(server: Server) -> bool:
    try:
        with urllib.request.urlopen(f"{server.url}/v2/health/ready", timeout=5):
            return True
    except OSError:
        return False
