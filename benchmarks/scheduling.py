"""The scheduler over real sockets, beside Triton with ONNX Runtime: urgency, ragged batching, overload, agreement."""

import argparse
import asyncio
import contextlib
import functools
import random
import string
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import uvloop

from benchmarks import feeds, models
from benchmarks.measure import FLOAT_TOLERANCE, add_threads_option, duration, relative_error
from benchmarks.serving import servers
from trunkline_server.cli.tools.load import Call, Client, Reply, percentile, throughput

URGENT, BULK = 1, 9
CLIENTS = 16
ROUNDS = 5
OVERLOAD = 3
TIMEOUT_SECONDS = 0.5
ROW = "{:<50}{:>30}{:>30}  {}"
TARGETS = {
    "urgent p95, bulk on the same model": "at most 2x idle",
    "urgent p95, bulk on another model": "at most 2x idle",
    "ragged texts a second": "2x Triton",
    "answers in time at 3x overload": "90% of peak",
    "memory in the overload, early and late": "flat",
    "largest change among batch-mates, classifier": "1e-5",
    "largest change among batch-mates, int8": "1e-5",
}


def require_answer(model: str, expected: feeds.Feed, outputs: feeds.Feed) -> None:
    for name, wanted in expected.items():
        # Triton gives an output of one value a row a trailing axis.
        if (error := relative_error([outputs[name].reshape(wanted.shape)], [wanted])) > FLOAT_TOLERANCE:
            raise RuntimeError(f"{model} gave a wrong {name}: relative error {error:.2g}")


def p95(replies: Sequence[Reply]) -> float:
    if not all(reply.answered for reply in replies):
        raise RuntimeError("a request whose latency is being measured was refused")
    return percentile(replies, 95)


def save_text_pipeline(path: Path, texts: list[str]) -> Path:
    """TF-IDF and logistic regression. Tokenizing is Python code, so its runs hold the GIL."""
    from skl2onnx import to_onnx
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    pipeline = make_pipeline(TfidfVectorizer(lowercase=False), LogisticRegression())
    pipeline.fit(texts, np.arange(len(texts)) % 2)
    path.write_bytes(to_onnx(pipeline, np.array([["text"]]), options={"zipmap": False}).SerializeToString())
    return path


def made_up_texts(count: int) -> list[str]:
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(3000)]
    return [" ".join(rng.choices(words, k=200)) for _ in range(count)]


class Workload:
    """The models, and requests to them with ONNX Runtime's answers."""

    def __init__(self, scratch: Path) -> None:
        texts = made_up_texts(200)
        self.files = {
            "classifier": models.path("family0-script"),
            "int8": models.path("minilm-int8"),
            "images": models.path("resnet50-script"),
            "pipeline": save_text_pipeline(scratch / "pipeline.onnx", texts),
        }
        text = functools.partial(models.feed, "family0-script")
        lengths = feeds.ragged_lengths(np.random.default_rng(0), 200)
        ragged = [text(length=length, seed=seed) for seed, length in enumerate(lengths)]
        self.urgent = self._calls("classifier", [text(length=32, seed=seed) for seed in range(8)], priority=URGENT)
        self.bulk = {
            "the same model": self._calls("classifier", [text(16, length=128)], priority=BULK),
            "another model": self._calls("images", [models.feed("resnet50-script", 4)], priority=BULK),
            "a text pipeline": self._calls("pipeline", [{"X": np.array(texts, object)[:, None]}], priority=BULK),
        }
        self.ragged = self._calls("classifier", ragged)
        self.timed = self._calls("classifier", ragged, timeout=int(TIMEOUT_SECONDS * 1e6))
        # Of one length, so that Triton merges them too. Each is held against its own answer alone.
        equal = [text(length=32, seed=seed) for seed in range(CLIENTS)]
        self.mates = {
            name: [Call.of(name, feed) for feed in (*equal, *ragged[:CLIENTS])] for name in ("classifier", "int8")
        }

    def _calls(self, model: str, inputs: Iterable[feeds.Feed], **parameters: int) -> list[Call]:
        session = onnxruntime.InferenceSession(self.files[model])
        names = [output.name for output in session.get_outputs()]
        answered = ((feed, dict(zip(names, session.run(None, feed)))) for feed in inputs)
        return [
            Call.of(model, feed, functools.partial(require_answer, model, expected), **parameters)
            for feed, expected in answered
        ]


async def urgency(client: Client, server: servers.Server, work: Workload, seconds: float) -> dict[str, str]:
    pause = functools.partial(random.Random(0).uniform, 0.02, 0.06)
    await client.closed_loop(work.urgent, 1, 1)
    idle = p95(await client.closed_loop(work.urgent, 1, seconds, pause))
    results = {"urgent p95, idle": duration(idle)}
    for name, calls in work.bulk.items():
        await client.closed_loop(calls, 1, 1)
        bulk = asyncio.create_task(client.closed_loop(calls, 4, seconds + 1))
        await asyncio.sleep(1)
        loaded = p95(await client.closed_loop(work.urgent, 1, seconds, pause))
        results[f"urgent p95, bulk on {name}"] = f"{duration(loaded)} ({loaded / idle:.1f}x)"
        results[f"  bulk requests a second on {name}"] = f"{throughput(await bulk):.1f}"
    return results


async def ragged_rate(server: servers.Server, work: Workload, seconds: float) -> float:
    async with Client(server.url) as client:
        return throughput(await client.closed_loop(work.ragged, CLIENTS, seconds))


def ragged(work: Workload, threads: int, seconds: float, with_triton: bool) -> list[float]:
    """Median rates, Trunkline's first. The servers take short turns, so that drift in the machine hits all alike."""
    files = {"classifier": work.files["classifier"]}
    with contextlib.ExitStack() as stack:
        running = [stack.enter_context(servers.trunkline(files, threads))]
        # Triton cannot merge different lengths, so it may do better with a single-threaded instance for each core.
        for instances in {1, threads} if with_triton else ():
            running.append(stack.enter_context(servers.triton(files, threads, instances)))
        _, *rounds = (
            [uvloop.run(ragged_rate(server, work, length)) for server in running]
            for length in (1, *[seconds / ROUNDS] * ROUNDS)
        )
    return np.median(rounds, axis=0).tolist()


async def overload(client: Client, server: servers.Server, work: Workload, seconds: float) -> dict[str, str]:
    await client.closed_loop(work.ragged, CLIENTS, 1)
    peak = throughput(await client.closed_loop(work.ragged, CLIENTS, seconds))
    flood = asyncio.create_task(client.open_loop(work.timed, OVERLOAD * peak, 2 * seconds))
    await asyncio.sleep(seconds / 2)
    early = server.resident_mebibytes()
    useful = throughput(await flood, within=TIMEOUT_SECONDS)
    return {
        "answers in time at 3x overload": f"{useful:.0f}/s ({useful / peak:.0%} of peak)",
        "memory in the overload, early and late": f"{early:.0f} and {server.resident_mebibytes():.0f} MiB",
    }


async def agreement(client: Client, server: servers.Server, work: Workload, seconds: float) -> dict[str, str]:
    results = {}
    for model, calls in work.mates.items():
        alone = [await client.infer(call) for call in calls]
        together = await asyncio.gather(*map(client.infer, calls))
        change = max(
            np.abs(first[name] - second[name]).max() for first, second in zip(alone, together) for name in first
        )
        results[f"largest change among batch-mates, {model}"] = f"{change:.1e}"
    return results


SCENARIOS = {scenario.__name__: scenario for scenario in (urgency, overload, agreement)}


async def measure(server: servers.Server, work: Workload, scenarios: Iterable[str], seconds: float) -> dict[str, str]:
    results: dict[str, str] = {}
    async with Client(server.url) as client:
        for name in scenarios:
            results |= await SCENARIOS[name](client, server, work, seconds)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scheduling", description=__doc__)
    scenarios = [*SCENARIOS, "ragged"]
    parser.add_argument("--scenarios", nargs="+", choices=scenarios, default=scenarios)
    parser.add_argument("--seconds", type=float, default=10, help="for each measurement (default: %(default)s)")
    parser.add_argument("--no-triton", action="store_true", help="measure Trunkline alone")
    add_threads_option(parser)
    arguments = parser.parse_args()
    ours, theirs = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        work = Workload(Path(scratch))
        if in_turn := [name for name in arguments.scenarios if name in SCENARIOS]:
            with servers.trunkline(work.files, arguments.threads) as server:
                ours = uvloop.run(measure(server, work, in_turn, arguments.seconds))
        if in_turn and not arguments.no_triton:
            with servers.triton(work.files, arguments.threads) as server:
                theirs = uvloop.run(measure(server, work, in_turn, arguments.seconds))
        if "ragged" in arguments.scenarios:
            rate, *others = ragged(work, arguments.threads, arguments.seconds, not arguments.no_triton)
            ours["ragged texts a second"] = f"{rate:.0f}" + (f" ({rate / max(others):.2f}x)" if others else "")
            theirs["ragged texts a second"] = f"{max(others):.0f}" if others else "-"
    print(ROW.format("", "Trunkline", "Triton", "target"))
    for name, result in ours.items():
        print(ROW.format(name, result, theirs.get(name, "-"), TARGETS.get(name, "")))


if __name__ == "__main__":
    main()
