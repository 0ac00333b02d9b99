"""The threads behind `InferenceSession.run_async`."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeAlias

from trunkline.providers.cpu import default_thread_count

Callback: TypeAlias = Callable[[list[Any], Any, str], None]
"""Takes the outputs, the caller's data, and an error's text, which is empty on success."""

_log = logging.getLogger("trunkline")


def start(run: Callable[[], list[Any]], callback: Callback, user_data: Any) -> None:
    _executor().submit(_complete, run, callback, user_data)


def _complete(run: Callable[[], list[Any]], callback: Callback, user_data: Any) -> None:
    try:
        outputs, problem = run(), ""
    except Exception as error:
        outputs, problem = [], str(error) or type(error).__name__
    try:
        callback(outputs, user_data, problem)
    except Exception:
        _log.exception("the callback of run_async failed")


@cache
def _executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(default_thread_count(), "trunkline-async")


os.register_at_fork(after_in_child=_executor.cache_clear)
