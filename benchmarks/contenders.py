"""Each engine behind one interface: load a file on a number of threads, get a function from a feed to outputs."""

import functools
import importlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.feeds import Feed

Runner = Callable[[Feed], Sequence[np.ndarray]]


def load_session(module: str, path: Path, threads: int, **provider_options: str) -> Runner:
    rt = importlib.import_module(module)
    options = rt.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3  # a wrongly declared output shape would be logged, and timed, on every call
    session = rt.InferenceSession(str(path), options, providers=[("CPUExecutionProvider", provider_options)])
    return functools.partial(session.run, None)


load_trunkline = functools.partial(load_session, "trunkline")
load_onnxruntime = functools.partial(load_session, "onnxruntime")


def load_openvino(path: Path, threads: int, precision: str = "f32") -> Runner | None:
    """None when OpenVINO cannot read the model, as with tree ensembles."""
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": precision,  # the default is bfloat16 wherever the CPU has it
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than the others are given
        "ENABLE_CPU_PINNING": False,  # it would pin the calling thread, which all contenders share
    }
    core = openvino.Core()
    try:
        model = core.read_model(path)
    except RuntimeError:
        return None
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True).to_tuple()
