"""Calls in both directions between the supervisor and one worker, over a socket pair that only they hold."""

import asyncio
import contextlib
import itertools
import pickle
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from trunkline_server.errors import Unavailable, as_server_error

Handlers = Mapping[str, Callable[..., Awaitable[Any]]]


class LinkClosed(Unavailable):
    """The process at the other end has gone."""


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, handlers: Handlers) -> None:
        self._writer = writer
        self._handlers = handlers
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self.closed = asyncio.create_task(self._read(reader))

    @classmethod
    async def over(cls, end: socket.socket, handlers: Handlers) -> "Link":
        return cls(*await asyncio.open_unix_connection(sock=end), handlers)

    async def call(self, method: str, *arguments: Any) -> Any:
        """Run the other side's handler. A `ServerError` that it raises is raised here."""
        if self.closed.done():
            raise LinkClosed("a process of the server has stopped")
        number = next(self._numbers)
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        self._send(number, method, arguments)
        try:
            return await answer
        finally:
            del self._waiting[number]

    def _send(self, number: int, method: str | None, payload: Any) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps((number, method, payload))
            self._writer.write(len(data).to_bytes(8) + data)

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                size = int.from_bytes(await reader.readexactly(8))
                self._receive(*pickle.loads(await reader.readexactly(size)))
        self._writer.close()
        for number in self._waiting:
            self._receive(number, None, LinkClosed("a process of the server has stopped"))

    def _receive(self, number: int, method: str | None, payload: Any) -> None:
        if method is not None:
            task = asyncio.create_task(self._answer(number, method, payload))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
        elif (answer := self._waiting.get(number)) and not answer.done():
            (answer.set_exception if isinstance(payload, Exception) else answer.set_result)(payload)

    async def _answer(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            result = await self._handlers[method](*arguments)
        except Exception as error:
            result = as_server_error(error)
        self._send(number, None, result)
