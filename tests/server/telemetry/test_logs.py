import json
import logging

from trunkline_server.telemetry.logs import JsonFormatter, TextFormatter

HOSTILE = "a\n2027-01-01 ERROR forged \x1b[2J\udcff"


def record(**fields):
    return logging.makeLogRecord({"msg": "model %s failed", "args": (HOSTILE,), "levelname": "INFO", **fields})


def test_a_text_record_is_one_printable_line():
    line = TextFormatter().format(record(request_id=HOSTILE))
    assert line.isprintable()
    assert "model a\\n2027" in line
    assert "request_id='a\\n2027" in line


def test_a_traceback_is_indented():
    error = ValueError(HOSTILE)
    _, *trace = TextFormatter().format(record(exc_info=(ValueError, error, None))).split("\n")
    assert len(trace) == 2
    assert all(line.startswith("    ") and line.isprintable() for line in trace)


def test_a_json_record_carries_its_fields():
    line = JsonFormatter().format(record(request_id="r\n1", rows=3))
    entry = json.loads(line)
    assert "\n" not in line
    assert (entry["level"], entry["request_id"], entry["rows"]) == ("INFO", "r\n1", 3)
    assert entry["message"].startswith("model a\n2027")
