"""A client of the Open Inference Protocol over HTTP, and closed and open loops of its requests."""

import asyncio
import itertools
import math
import random
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

import aiohttp
import numpy as np
import orjson

from trunkline.graph.model import Port
from trunkline_server.api.http.json_values import from_array, parse, to_array
from trunkline_server.api.tensors import dtype_of, element_count, from_raw, to_raw
from trunkline_server.cli.tools.terminal import ToolError
from trunkline_server.errors import InvalidRequest
from trunkline_server.request import DATATYPES, Tensors

JSON_LENGTH = "Inference-Header-Content-Length"
PATIENCE_SECONDS = 60.0
MOST_UNANSWERED = 10_000
_MOST_LATENESS_SECONDS = 5.0
_REFUSALS = (429, 503, 504)


class RequestFailed(ToolError):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Call:
    """A request, encoded beforehand so that sending it costs little."""

    path: str
    body: bytes
    headers: Mapping[str, str]
    priority: int = 0
    verify: Callable[[Tensors], None] | None = None
    """Raises if the outputs are wrong. That, or any failure of such a call but a refusal, ends a loop."""

    @classmethod
    def of(
        cls,
        model: str,
        feed: Tensors,
        verify: Callable[[Tensors], None] | None = None,
        *,
        version: str = "",
        binary: bool = True,
        **parameters: int,
    ) -> "Call":
        raw = [to_raw(array) for array in feed.values()] if binary else []
        contents: Iterable[dict[str, Any]] = (
            ({"parameters": {"binary_data_size": len(data)}} for data in raw)
            if binary
            else ({"data": orjson.Fragment(from_array(array))} for array in feed.values())
        )
        inputs = [
            {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape, **content}
            for (name, array), content in zip(feed.items(), contents)
        ]
        stated = {key: value for key, value in (parameters | {"binary_data_output": binary}).items() if value}
        head = orjson.dumps({"inputs": inputs} | ({"parameters": stated} if stated else {}))
        headers = {JSON_LENGTH: str(len(head))} if binary else {"Content-Type": "application/json"}
        path = f"{model_path(model, version)}/infer"
        return cls(path, b"".join([head, *raw]), headers, parameters.get("priority", 0), verify)


class Reply(NamedTuple):
    ended: float
    """By `time.perf_counter`."""
    seconds: float
    priority: int
    refused: bool = False
    """Whether the server shed the request or let it time out."""
    failure: str = ""

    @property
    def answered(self) -> bool:
        return not (self.refused or self.failure)


def model_path(name: str, version: str = "") -> str:
    return f"/v2/models/{quote(name, safe=',')}" + (f"/versions/{quote(version, safe='')}" if version else "")


class Client:
    def __init__(self, url: str, headers: Sequence[str] = ()) -> None:
        """`url` may lack its scheme, and may have a path that a proxy puts before `/v2`."""
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v2")
        try:
            parts = urlsplit(self.url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise ToolError(f"{url!r} is not an HTTP address, such as http://127.0.0.1:8000") from None
        if parts.username:
            raise ToolError("give credentials with --header 'Authorization: ...', not in the address")
        pairs = [header.partition(":") for header in headers]
        if not all(name.strip() and colon and (name + value).isprintable() for name, colon, value in pairs):
            raise ToolError("--header takes one line of the form 'NAME: VALUE'")
        self._headers = {"Accept-Encoding": "identity"} | {name.strip(): value.strip() for name, _, value in pairs}

    async def __aenter__(self) -> "Client":
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(PATIENCE_SECONDS)
        self._session = aiohttp.ClientSession(connector=connector, timeout=timeout, headers=self._headers)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def _request(self, method: str, path: str, **options: Any) -> tuple[bytes, str | None]:
        try:
            # A redirect would take the load, and the headers, to a server that the user did not name.
            async with self._session.request(method, self.url + path, allow_redirects=False, **options) as response:
                body = await response.read()
        except TimeoutError:
            raise RequestFailed(f"{self.url} did not answer within {PATIENCE_SECONDS:g} s") from None
        except aiohttp.ClientError as error:
            raise RequestFailed(f"no HTTP answer from {self.url}: {error}") from None
        if response.status != 200:
            text = body[:300].decode(errors="replace")
            raise RequestFailed(f"{self.url} answered {response.status}: {text}", response.status)
        return body, response.headers.get(JSON_LENGTH)

    async def takes_binary(self) -> bool:
        body, _ = await self._request("GET", "/v2")
        return b"binary_tensor_data" in body

    async def inputs(self, model: str, version: str = "") -> list[Port]:
        body, _ = await self._request("GET", model_path(model, version))
        try:
            return [_port(each["name"], each["datatype"], each["shape"]) for each in parse(body)["inputs"]]
        except (InvalidRequest, LookupError, TypeError):
            raise RequestFailed(f"{self.url} does not describe the inputs of {model!r}") from None

    async def infer(self, call: Call) -> Tensors:
        return self._outputs(*await self._request("POST", call.path, data=call.body, headers=call.headers))

    def _outputs(self, body: bytes, json_length: str | None) -> Tensors:
        try:
            outputs, offset = {}, int(json_length or len(body))
            for tensor in parse(body[:offset])["outputs"]:
                name, shape = tensor["name"], tensor["shape"]
                layout = name, dtype_of(name, tensor["datatype"]), shape, element_count(name, shape)
                if (length := (tensor.get("parameters") or {}).get("binary_data_size")) is None:
                    outputs[name] = to_array(*layout, tensor["data"])
                else:
                    outputs[name], offset = from_raw(*layout, body[offset : offset + length]), offset + length
        except (InvalidRequest, LookupError, TypeError, ValueError) as error:
            raise RequestFailed(f"the answer of {self.url} does not follow the protocol: {error}") from None
        return outputs

    async def send(self, call: Call, due: float | None = None) -> Reply:
        """Latency counts from `due`, so that it includes any time for which the sender fell behind."""
        began = due or time.perf_counter()
        try:
            answer = await self._request("POST", call.path, data=call.body, headers=call.headers)
        except RequestFailed as error:
            ended, refused = time.perf_counter(), error.status in _REFUSALS
            if call.verify and not refused:
                raise
            return Reply(ended, ended - began, call.priority, refused, "" if refused else str(error))
        ended = time.perf_counter()
        if call.verify:
            call.verify(self._outputs(*answer))
        return Reply(ended, ended - began, call.priority)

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
        rng, upcoming, replies = random.Random(0), itertools.cycle(calls), list[Reply]()
        unanswered = 0

        async def one(call: Call, due: float) -> None:
            nonlocal unanswered
            replies.append(await self.send(call, due))
            unanswered -= 1

        due = time.perf_counter()
        end = due + seconds
        async with asyncio.TaskGroup() as group:
            while (due := due + rng.expovariate(per_second)) < end:
                call, now = next(upcoming), time.perf_counter()
                if is_on_time := now < end + _MOST_LATENESS_SECONDS:
                    await asyncio.sleep(due - now)
                if is_on_time and unanswered < MOST_UNANSWERED:
                    unanswered += 1
                    group.create_task(one(call, min(due, time.perf_counter())))
                else:
                    replies.append(Reply(due, 0.0, call.priority, failure="not sent: too many were waiting already"))
        return replies


def _port(name: str, datatype: str, shape: Sequence[int]) -> Port:
    return Port(name, datatype, dtype_of(name, datatype), tuple(None if size < 0 else size for size in shape))


def throughput(replies: Sequence[Reply], within: float = math.inf) -> float:
    """Answers a second, counting only those that took at most `within` seconds."""
    span = max(reply.ended for reply in replies) - min(reply.ended - reply.seconds for reply in replies)
    return sum(reply.answered and reply.seconds <= within for reply in replies) / span


def percentile(replies: Sequence[Reply], rank: float) -> float | None:
    """Of the answered requests' latencies."""
    latencies = [reply.seconds for reply in replies if reply.answered]
    return float(np.percentile(latencies, rank)) if latencies else None
