"""The server's settings. Each field is a flag of `trunkline serve`, a `TRUNKLINE_*` variable and a key of its file."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import psutil
from pydantic import AfterValidator, BaseModel, ByteSize, ConfigDict, Field, SecretStr, ValidationError, model_validator

MIB = 1 << 20
_SHORTEST_KEY = 16
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def memory_limit(limit_files: Iterable[Path] = _CONTAINER_LIMITS) -> int:
    """The container's memory, or else the host's. The default budgets are parts of it."""
    limits = [psutil.virtual_memory().total]
    for path in limit_files:
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(path.read_text()))
    return min(limits)


def _usable_key(given: SecretStr) -> SecretStr:
    key = given.get_secret_value().strip()  # a secret made with `echo` ends in a line break
    if len(key) < _SHORTEST_KEY or not (key.isascii() and key.isprintable()):
        raise ValueError(f"a key must be at least {_SHORTEST_KEY} printable ASCII characters")
    return SecretStr(key)


ApiKey = Annotated[SecretStr, AfterValidator(_usable_key)]
Origin = Annotated[str, Field(pattern=r"^(\*|[a-zA-Z][\w+.-]*://[^/\s*]+/?)$")]


def _default_download_dir() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "trunkline")
    return Path(os.environ.get("TRUNKLINE_CACHE_DIR") or usual, "repositories").expanduser()


class ServerSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    # Models
    model_repository: list[str] = Field([], description="A model file, a folder, or an s3://, gs:// or hf:// address.")
    model_name: str = Field("", description="The name to serve under, if the repository is a single model.")
    model_control_mode: Literal["poll", "none", "explicit"] = Field(
        "poll", description="poll: follow the files. none: load once. explicit: clients load and unload."
    )
    load_model: list[str] = Field([], description="Load only these models at start-up; * means all.")
    load_on_demand: bool = Field(False, description="Load a model on first use, and evict idle ones to make room.")
    repository_poll_secs: float = Field(2.0, gt=0, description="Seconds between looks at the repository.")
    model_memory_budget: ByteSize | None = Field(
        None, description="Most memory for weights, such as 4GiB. Default: 70% of the container's or the host's."
    )
    strict_readiness: bool = Field(True, description="Be ready only once every start-up model is loaded and warm.")
    exit_on_error: bool = Field(False, description="Exit if a start-up model fails to load.")
    providers: list[str] = Field([], description="Execution providers, best first. Default: the CPU.")
    operator_modules: list[str] = Field([], description="Installed Python modules that register custom operators.")
    storage_options: dict[str, Any] = Field({}, description="fsspec options for a remote repository, as JSON.")
    download_dir: Path = Field(default_factory=_default_download_dir, description="Where S3 and GCS files are kept.")

    # Listeners
    host: str = Field("127.0.0.1", description="Address to listen on.")
    http_port: int = Field(8000, ge=0, le=65535, description="HTTP port; 0 picks a free one.")
    grpc_port: int = Field(8001, ge=0, le=65535, description="gRPC port; 0 picks a free one.")
    metrics_port: int = Field(8002, ge=0, le=65535, description="Prometheus port; 0 picks a free one.")
    allow_http: bool = Field(True, description="Serve HTTP.")
    allow_grpc: bool = Field(True, description="Serve gRPC.")
    allow_metrics: bool = Field(True, description="Serve metrics.")
    max_body_bytes: ByteSize = Field(ByteSize(64 * MIB), gt=0, description="Largest request, also once decompressed.")
    http_timeout_secs: float = Field(75.0, gt=0, description="Seconds before an idle or stalled connection is closed.")
    grpc_acceptors: int = Field(16, ge=1, description="gRPC servers that share the port; 1 keeps it exclusive.")
    max_stream_requests: int = Field(64, ge=1, description="Most unanswered requests on one gRPC stream.")
    grpc_keepalive_secs: float = Field(60.0, gt=0, description="Seconds between pings to a silent gRPC client.")
    grpc_keepalive_timeout_secs: float = Field(20.0, gt=0, description="Seconds that it has to answer one.")
    grpc_min_ping_secs: float = Field(5.0, ge=0, description="Fewest seconds between a gRPC client's own pings.")
    grpc_max_connection_age_secs: float = Field(
        0.0, ge=0, description="Age at which a gRPC client is told to connect again; 0 means never."
    )

    # Security
    tls_cert_file: Path | None = Field(None, description="PEM certificate chain; turns on TLS for HTTP and gRPC.")
    tls_key_file: Path | None = Field(None, description="Its PEM private key.")
    tls_client_ca_file: Path | None = Field(None, description="Demand client certificates signed by these PEM CAs.")
    api_key: ApiKey | None = Field(None, description="One API key with every right. Better given as a variable.")
    api_keys_file: Path | None = Field(None, description="A TOML file of API keys, with their roles and priorities.")
    allowed_origins: list[Origin] = Field([], description="Other sites whose pages may call, as https://app.example.")
    allowed_hosts: list[str] = Field([], description="Names that clients know this server by; * is a wildcard.")

    # Compute
    threads: int = Field(0, ge=0, description="Compute threads in all; 0 means one for each available core.")
    workers: int = Field(1, ge=1, description="Processes that share the ports and divide the threads.")
    max_queued_secs: float = Field(10.0, gt=0, description="Queued compute time past which work is refused.")
    max_queued_bytes: ByteSize = Field(
        default_factory=lambda: ByteSize(min(512 * MIB, memory_limit() // 10)),
        gt=0,
        description="The same limit for queued inputs. Default: a tenth of the memory, up to 512MiB.",
    )
    guaranteed_share: float = Field(0.05, ge=0, lt=1, description="Share of compute kept for less urgent work.")
    hang_secs: float = Field(60.0, gt=0, description="Seconds without progress after which liveness fails.")

    # Life cycle
    shutdown_delay_secs: float = Field(0.0, ge=0, description="After SIGTERM, seconds to go on taking requests.")
    exit_timeout_secs: float = Field(30.0, ge=0, description="Then, seconds that accepted work has to finish.")
    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="Least severity to log.")
    log_format: Literal["text", "json"] = Field("text", description="Log lines for people, or JSON for machines.")
    access_log: bool = Field(False, description="Log a line for each request, with its id, key, status and time.")
    otlp_endpoint: str = Field("", pattern="^(https?://.+)?$", description="Send traces to this OTLP/HTTP collector.")

    @model_validator(mode="after")
    def _tls_is_whole(self) -> Self:
        pair = (self.tls_cert_file, self.tls_key_file)
        if any((*pair, self.tls_client_ca_file)) and not all(pair):
            raise ValueError("TLS needs both --tls-cert-file and --tls-key-file")
        return self

    @property
    def has_keys(self) -> bool:
        return bool(self.api_key or self.api_keys_file)

    @property
    def allow_remote_control(self) -> bool:
        return self.model_control_mode == "explicit"


def explain(error: ValidationError) -> str:
    """pydantic's findings on one line, without its links and type codes."""
    findings = []
    for finding in error.errors():
        where = ".".join(map(str, finding["loc"]))
        what = "unknown setting" if finding["type"] == "extra_forbidden" else finding["msg"]
        if finding["type"] == "literal_error":
            what += f", not {finding['input']!a:.40}"
        findings.append(f"{where}: {what.removeprefix('Value error, ')}".removeprefix(": "))
    return "; ".join(findings)
