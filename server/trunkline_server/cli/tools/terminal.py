"""Results go to standard output, as tables or JSON; progress and errors go to standard error."""

import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import numpy as np
from rich import box, filesize, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

T = TypeVar("T")
_WIDTH_OF_A_FILE = 160
_NON_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


class ToolError(Exception):
    """The command cannot do its work. The text says what to change."""


class CheckFailed(ToolError):
    """The command did its work, and what it found is bad."""


def printable(text: str) -> str:
    """Names come from files and servers, and must not steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _console() -> Console:
    return Console(width=None if sys.stdout.isatty() else _WIDTH_OF_A_FILE)


def say(text: str = "", style: str = "") -> None:
    _console().print(Text(printable(text), style), soft_wrap=True)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A column whose name starts with `>` is aligned to the right. A table without rows is left out."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in columns:
        grid.add_column(name.removeprefix(">"), justify="right" if name.startswith(">") else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(Text("" if cell is None else printable(str(cell))) for cell in row))
    if grid.row_count:
        say()
        _console().print(grid)


def to_json(value: Any) -> str:
    return json.dumps(_plain(value), allow_nan=False)


def _plain(value: Any) -> Any:
    """Numbers that JSON lacks are spelled as the server spells them."""
    if is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist() if value.dtype.kind in "biu" else _plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return _NON_FINITE[str(value)] if isinstance(value, float) and not math.isfinite(value) else value


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return (
        f"{seconds * 1e6:.1f} µs"
        if seconds < 1e-3
        else f"{seconds * 1e3:.2f} ms"
        if seconds < 10
        else f"{seconds:.1f} s"
    )


size = filesize.decimal


def shape(dims: Iterable[object]) -> str:
    return f"[{', '.join('?' if dim is None else str(dim) for dim in dims)}]"


def counts(counted: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counted.items()) or "none"


@contextmanager
def progress_bar(description: str, total: float | None = None) -> Iterator[progress.Progress]:
    """It has one task, shows only on a terminal, and redraws seldom enough not to disturb a measurement."""
    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    ) as bar:
        bar.add_task(printable(description), total=total)
        yield bar


def track(items: Sequence[T], description: str) -> Iterator[T]:
    with progress_bar(description, len(items)) as bar:
        for item in items:
            yield item
            bar.advance(bar.task_ids[0])
