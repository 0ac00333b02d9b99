"""Times the CUDA provider beside PyTorch, eager and compiled with CUDA graphs, at equal precision.

    python -m benchmarks.gpu [bert/1 resnet50/64 ...] [--precisions fp32 fp16] [--json FILE]

Each case is prepared in a process of its own, all at once. Then they are timed one at a time.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import trunkline as rt
from benchmarks import feeds, measure

CUDA = "CUDAExecutionProvider"
OURS, EAGER, COMPILED, ORT = "Trunkline", "PyTorch eager", "torch.compile", "onnxruntime-gpu"
PLACES = ("host", "device")
"""Where inputs start and outputs end."""


class Case(NamedTuple):
    model: str
    batch: int
    ragged: bool
    targets: dict[str, float]


CASES = {
    "bert/1": Case("bert", 1, False, {EAGER: 2, COMPILED: 1}),
    "bert/64": Case("bert", 64, False, {COMPILED: 1}),
    "bert/ragged": Case("bert", 64, True, {COMPILED: 2}),
    "resnet50/1": Case("resnet50", 1, False, {EAGER: 2, COMPILED: 1}),
    "resnet50/64": Case("resnet50", 64, False, {COMPILED: 1}),
}
_TORCH_TYPES = {"fp32": "float32", "tf32": "float32", "fp16": "float16", "bf16": "bfloat16"}
Calls = dict[str, Callable[[], Any]]
"""By place."""


def _session_calls(runtime: Any, path: Path, feed: feeds.Feed, options: dict[str, Any]) -> Calls:
    session = runtime.InferenceSession(str(path), providers=[(CUDA, options)])
    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_ortvalue_input(name, runtime.OrtValue.ortvalue_from_numpy(array, "cuda", 0))
    binding.bind_output("logits", "cuda")
    return {"host": lambda: session.run(None, feed), "device": lambda: session.run_with_iobinding(binding)}


def _torch_calls(model: Any, feed: feeds.Feed, precision: str, compiled: bool) -> Calls:
    import torch

    dtype = getattr(torch, _TORCH_TYPES[precision])
    # Each is the faster layout for its kind of convolution.
    layout = torch.contiguous_format if precision == "fp32" else torch.channels_last
    model = model.to("cuda", dtype, memory_format=layout)

    def forward(*tensors: Any) -> Any:
        return model(*(x.to(dtype, memory_format=layout) if x.is_floating_point() else x for x in tensors))[0].float()

    call = torch.no_grad()(torch.compile(forward, mode="reduce-overhead") if compiled else forward)
    resident = [torch.from_numpy(array).cuda() for array in feed.values()]
    return {
        "host": lambda: [call(*(torch.from_numpy(array).cuda() for array in feed.values())).cpu().numpy()],
        "device": lambda: (call(*resident), torch.cuda.synchronize()),
    }


def _allow_tf32(allowed: bool) -> None:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed
    torch.backends.cudnn.benchmark = True


def _prepare(case: Case, precision: str, peers: list[str]) -> tuple[dict[str, Calls], dict[str, float]]:
    """The warmed-up contenders, and each one's distance from PyTorch's answer in float32."""
    import onnxruntime

    from benchmarks import gpu_models

    feed = gpu_models.feed(case.model, case.batch, case.ragged)
    with tempfile.TemporaryDirectory() as folder:
        model = gpu_models.build(case.model, path := Path(folder, "model.onnx"))
        contenders = {OURS: _session_calls(rt, path, feed, {"precision": precision})}
        if CUDA in onnxruntime.get_available_providers() and _TORCH_TYPES[precision] == "float32":
            contenders[ORT] = _session_calls(onnxruntime, path, feed, {"use_tf32": int(precision == "tf32")})
    _allow_tf32(False)
    expected = _torch_calls(model, feed, "fp32", compiled=False)["host"]()
    _allow_tf32(precision == "tf32")
    contenders |= {peer: _torch_calls(model, feed, precision, compiled=peer == COMPILED) for peer in peers}
    for calls in contenders.values():
        for call in [*calls.values()] * 3:
            call()
    return contenders, {name: measure.relative_error(calls["host"](), expected) for name, calls in contenders.items()}


def _measure(name: str, precision: str, peers: list[str], prepared: Any, turn: Any, timed: Any) -> dict[str, Any]:
    try:
        try:
            contenders, errors = _prepare(CASES[name], precision, peers)
        finally:
            prepared.wait()
        with turn:
            seconds = {
                place: measure.interleave({who: calls[place] for who, calls in contenders.items()}, 0)
                for place in PLACES
            }
    finally:
        timed.wait()  # freeing this case's memory would disturb the one being timed
    return {"case": name, "precision": precision, "seconds": seconds, "errors": errors}


def _report(result: dict[str, Any]) -> bool:
    """Prints one case, and tells whether it met its targets."""
    met, targets = True, CASES[result["case"]].targets
    for place, seconds in result["seconds"].items():
        cells = [f"{OURS} {measure.duration(seconds[OURS])}"]
        for peer in [peer for peer in seconds if peer != OURS]:
            ratio = seconds[peer] / seconds[OURS]
            missed = ratio < targets.get(peer, 0)
            met &= not missed
            cells.append(f"{peer} {measure.duration(seconds[peer])} ({ratio:.2f}x{', MISSED' * missed})")
        print(f"{result['case']:12} {result['precision']} {place:6} {' | '.join(cells)}")
    print(f"{'':17} error  {' | '.join(f'{who} {error:.1e}' for who, error in result['errors'].items())}", flush=True)
    worst_peer = np.max([error for who, error in result["errors"].items() if who != OURS])
    return met and result["errors"][OURS] <= max(measure.FLOAT_TOLERANCE, 2 * worst_peer)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--precisions", nargs="+", choices=list(_TORCH_TYPES), default=["fp32", "fp16"])
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"unknown cases: {sorted(unknown)}")
    peers = [EAGER] if arguments.no_compile else [EAGER, COMPILED]
    jobs = [(name, precision) for precision in arguments.precisions for name in arguments.cases or CASES]
    os.environ.update(OMP_NUM_THREADS="2", TORCHINDUCTOR_COMPILE_THREADS="1")
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        prepared, turn, timed = manager.Barrier(len(jobs)), manager.Lock(), manager.Barrier(len(jobs))
        futures = [pool.submit(_measure, *job, peers, prepared, turn, timed) for job in jobs]
        results = [future.result() for future in futures if not future.exception()]
    verdicts = list(map(_report, results))
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))
    for future in futures:
        future.result()
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    raise SystemExit(main())
