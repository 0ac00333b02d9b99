"""Closed and open loops of binary HTTP requests. Bodies are made beforehand, and every answer is checked."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp
import numpy as np
from tritonclient.http import InferenceServerClient, InferInput
from tritonclient.utils import np_to_triton_dtype

from benchmarks.feeds import Feed
from benchmarks.measure import FLOAT_TOLERANCE, relative_error

JSON_LENGTH = "Inference-Header-Content-Length"


@dataclass(frozen=True)
class Call:
    model: str
    body: bytes
    json_length: int
    expected: dict[str, np.ndarray] | None

    @classmethod
    def of(cls, model: str, feed: Feed, expected: dict[str, np.ndarray] | None, **parameters: int) -> "Call":
        inputs = [
            InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
            for name, array in feed.items()
        ]
        return cls(model, *InferenceServerClient.generate_request_body(inputs, **parameters), expected)


class Reply(NamedTuple):
    ended: float
    seconds: float
    outputs: dict[str, np.ndarray] | None
    """None if the server refused the request or let it time out."""


class Client:
    def __init__(self, url: str) -> None:
        self._url = url

    async def __aenter__(self) -> "Client":
        self._session = aiohttp.ClientSession(self._url, connector=aiohttp.TCPConnector(limit=0))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def send(self, call: Call) -> Reply:
        began, headers = time.perf_counter(), {JSON_LENGTH: str(call.json_length), "Accept-Encoding": "identity"}
        async with self._session.post(f"/v2/models/{call.model}/infer", data=call.body, headers=headers) as response:
            body = await response.read()
        ended = time.perf_counter()
        if response.status == 503:
            return Reply(ended, ended - began, None)
        if response.status != 200:
            raise RuntimeError(f"{call.model} answered {response.status}: {body[:300]!r}")
        result = InferenceServerClient.parse_response_body(body, header_length=int(response.headers[JSON_LENGTH]))
        outputs = {output["name"]: result.as_numpy(output["name"]) for output in result.get_response()["outputs"]}
        for name, expected in (call.expected or {}).items():
            # Triton gives an output of one value a row a trailing axis.
            if (error := relative_error([outputs[name].reshape(expected.shape)], [expected])) > FLOAT_TOLERANCE:
                raise RuntimeError(f"{call.model} gave a wrong {name}: relative error {error:.2g}")
        return Reply(ended, ended - began, outputs)

    async def closed_loop(
        self, calls: Sequence[Call], clients: int, seconds: float, pause: Callable[[], float] | None = None
    ) -> list[Reply]:
        """Each client sends its next request when it has an answer, and after `pause()` seconds."""
        end, upcoming, replies = time.perf_counter() + seconds, itertools.cycle(calls), []

        async def client() -> None:
            while time.perf_counter() < end:
                replies.append(await self.send(next(upcoming)))
                if pause:
                    await asyncio.sleep(pause())

        await asyncio.gather(*(client() for _ in range(clients)))
        return replies

    async def open_loop(self, calls: Sequence[Call], per_second: float, seconds: float) -> list[Reply]:
        """Requests arrive at random moments, whatever becomes of the earlier ones."""
        rng, upcoming, tasks = random.Random(0), itertools.cycle(calls), []
        due = began = time.perf_counter()
        while (due := due + rng.expovariate(per_second)) < began + seconds:
            await asyncio.sleep(due - time.perf_counter())
            tasks.append(asyncio.create_task(self.send(next(upcoming))))
        return await asyncio.gather(*tasks)


def throughput(replies: Sequence[Reply], within: float = float("inf")) -> float:
    """Answers a second, counting only those that took at most `within` seconds."""
    span = max(reply.ended for reply in replies) - min(reply.ended - reply.seconds for reply in replies)
    return sum(reply.outputs is not None and reply.seconds <= within for reply in replies) / span


def p95(replies: Sequence[Reply]) -> float:
    if any(reply.outputs is None for reply in replies):
        raise RuntimeError("a request whose latency is being measured was refused")
    return float(np.percentile([reply.seconds for reply in replies], 95))
