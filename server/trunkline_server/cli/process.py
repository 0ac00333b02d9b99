"""What every serving process does: logs, signals, the event loop and the exit status."""

import asyncio
import atexit
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from typing import NoReturn

import uvloop

from trunkline_server.settings import ServerSettings
from trunkline_server.telemetry.logs import configure_logging

logger = logging.getLogger("trunkline")


class StartupError(Exception):
    """The server cannot run; the text tells the operator why."""


def configure_logs(settings: ServerSettings) -> None:
    configure_logging(settings.log_level, json=settings.log_format == "json")
    # These log each request that they make, and at debug level its credentials.
    for client in ("httpx", "httpx2", "httpcore", "botocore", "aiobotocore", "urllib3"):
        logging.getLogger(client).setLevel(logging.WARNING)


def run(main: Callable[[asyncio.Event], Awaitable[None]]) -> NoReturn:
    """Run `main`, which ends gracefully once its event is set. A second Ctrl-C does not wait for it."""

    async def with_signals() -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        loop.add_signal_handler(signal.SIGTERM, stop.set)
        loop.add_signal_handler(signal.SIGINT, lambda: _exit(128 + signal.SIGINT) if stop.is_set() else stop.set())
        try:
            await main(stop)
        except StartupError as error:
            logger.error("%s", error)
            _exit(1)
        _exit(0)

    uvloop.run(with_signals())
    raise AssertionError("with_signals never returns")


def _exit(status: int) -> NoReturn:
    """An ordinary exit would wait for a compilation or a download that nobody wants any more."""
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)


def announce(settings: ServerSettings, ports: dict[str, int | None]) -> None:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    addresses = {
        "http": f"{'https' if settings.tls_cert_file else 'http'}://{host}:{ports['http']}",
        "grpc": f"{host}:{ports['grpc']}",
        "metrics": f"http://{host}:{ports['metrics']}/metrics",
    }
    logger.info("listening", extra={kind: address for kind, address in addresses.items() if ports[kind] is not None})
