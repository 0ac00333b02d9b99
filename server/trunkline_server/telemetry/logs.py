"""Logging as text or JSON, one line a record. Fields given by `extra=` are part of the line."""

import logging
from datetime import UTC, datetime
from typing import Any

import orjson

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


def configure_logging(level: str | int = "INFO", json: bool = False) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if json else TextFormatter())
    logging.basicConfig(level=level.upper() if isinstance(level, str) else level, handlers=[handler], force=True)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": _timestamp(record),
            "level": record.levelname,
            "logger": record.name,
            "message": _encodable(record.getMessage()),
            **{key: _encodable(value) if isinstance(value, str) else value for key, value in _fields(record).items()},
        }
        if record.exc_info:
            entry["exception"] = _encodable(self.formatException(record.exc_info))
        return orjson.dumps(entry, default=str).decode()


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {key}={value!r}" for key, value in _fields(record).items())
        line = f"{_timestamp(record)} {record.levelname:<7} {_printable(record.getMessage() + fields)}"
        if not record.exc_info:
            return line
        # Indented, so that no text inside an exception can pass for a record of its own.
        trace = self.formatException(record.exc_info).split("\n")
        return "\n    ".join([line, *map(_printable, trace)])


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    return {key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS}


def _timestamp(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")


def _printable(text: str) -> str:
    """Escape line breaks and terminal controls, which names from models and requests may hold."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _encodable(text: str) -> str:
    """Escape lone surrogates, which a file name that is not UTF-8 brings."""
    return text.encode(errors="backslashreplace").decode()
