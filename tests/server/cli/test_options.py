import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from trunkline_server.cli import app
from trunkline_server.cli.options import FIELDS, SettingsError, flag_of, read_settings
from trunkline_server.cli.triton_flags import translate
from trunkline_server.repository import ModelConfig

DOCS = Path(__file__).parents[3] / "docs"


def test_flags_beat_the_environment_which_beats_the_file(tmp_path, monkeypatch):
    file = tmp_path / "server.toml"
    file.write_text('\ufeffhttp-port = 1\r\ngrpc_port = 1\r\nmetrics_port = 1\r\nmodel_repository = "a,b"\r\n')
    variables = {"GRPC_PORT": "2", "METRICS_PORT": "2", "LOAD_MODEL": "x, y", "MAX_BODY_BYTES": "1MiB", "HOST": ""}
    for name, value in variables.items():
        monkeypatch.setenv(f"TRUNKLINE_{name}", value)
    settings = read_settings({"metrics_port": "3", "http_port": None, "storage_options": '{"anon": true}'}, file)
    assert (settings.http_port, settings.grpc_port, settings.metrics_port) == (1, 2, 3)
    assert (settings.model_repository, settings.load_model) == (["a,b"], ["x", "y"])
    assert (settings.max_body_bytes, settings.storage_options, settings.host) == (2**20, {"anon": True}, "127.0.0.1")


def test_the_links_that_kubernetes_makes_for_a_service_are_not_settings(monkeypatch):
    """A Service called trunkline-grpc puts this variable in every pod of its namespace."""
    monkeypatch.setenv("TRUNKLINE_GRPC_PORT", "tcp://service:8001")
    assert read_settings({}).grpc_port == 8001


@pytest.mark.parametrize(
    ("tritons", "ours"),
    [
        (
            "--model-store=/mnt/models --http-port=8080 --allow-http=true --allow-grpc=false",
            "--model-repository=/mnt/models --http-port=8080 --allow-http --no-allow-grpc",
        ),
        (
            "--model-store /m --strict-readiness 0 --log-verbose 1",
            "--model-repository=/m --no-strict-readiness --log-level=debug",
        ),
        ("--grpc-max-connection-age 1500", "--grpc-max-connection-age-secs=1.5"),
        ("--load-on-demand models --log-verbose=0 --allow-sagemaker=false", "--load-on-demand models"),
        ("--http-address=::1 --grpc-address ::1 --log-format ISO8601", "--log-format=text --host=::1"),
    ],
)
def test_tritons_flags_are_translated(tritons, ours):
    assert translate(tritons.split()) == (ours.split(), [])


def test_tritons_other_flags_are_reported_or_refused():
    ours, notes = translate(["--disable-auto-complete-config", "models", "--backend-config", "a,b=c", "--threads=1"])
    assert ours == ["models", "--threads=1"]
    assert [note.partition(" has no effect")[0] for note in notes] == [
        "--disable-auto-complete-config",
        "--backend-config",
    ]
    with pytest.raises(SettingsError, match="--http-restricted-api is not supported"):
        translate(["--http-restricted-api=model-repository:key=value"])
    with pytest.raises(SettingsError, match="one address"):
        translate(["--metrics-address=0.0.0.0"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "say which models"),
        (["m", "--http-port=70000"], "http_port: Input should be less"),
        (["m", "--model-control-mode=manual"], "'poll', 'none' or 'explicit'"),
        (["m", "--allow-http=maybe"], "true or false"),
        (["m", "--config=absent.toml"], "cannot read absent.toml"),
        (["m", "--model-namespacing=true"], "--model-namespacing is not supported"),
    ],
)
def test_bad_settings_are_named(arguments, message):
    result = CliRunner().invoke(app, ["serve", *arguments])
    assert result.exit_code == 2
    assert message in result.output


def test_the_command_line_starts_without_the_engine_or_the_server():
    script = "import sys, trunkline_server.cli; print({'numpy', 'onnx', 'grpc', 'fastapi'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_every_setting_is_documented():
    manual = "".join(page.read_text() for page in DOCS.glob("*.md"))
    assert [name for name in FIELDS if f"`{flag_of(name)}`" not in manual] == []
    assert [name for name in ModelConfig.model_fields if f"`{name}`" not in manual] == []
