"""Rewrites a `tritonserver` command line as ours, so that a deployment's arguments can stay as they are."""

from collections import deque

from trunkline_server.cli.options import FIELDS, SettingsError, flag_of

_RENAMED = {"--model-store": "--model-repository", "--http-max-input-size": "--max-body-bytes"}
_MILLISECONDS = {
    "--grpc-keepalive-time": "--grpc-keepalive-secs",
    "--grpc-keepalive-timeout": "--grpc-keepalive-timeout-secs",
    "--grpc-http2-min-recv-ping-interval-without-data": "--grpc-min-ping-secs",
    "--grpc-max-connection-age": "--grpc-max-connection-age-secs",
}
_ADDRESSES = ("--http-address", "--grpc-address", "--metrics-address")
_TRUTH = dict.fromkeys(("true", "on", "1", "yes"), True) | dict.fromkeys(("false", "off", "0", "no"), False)

_NO_EFFECT = {
    "the configuration is always completed from the model": "strict-model-config disable-auto-complete-config",
    "the engine is built in": "backend-config backend-directory repoagent-directory",
    "use --threads and --workers": "http-thread-count grpc-infer-thread-count buffer-manager-thread-count host-policy",
    "models load one at a time, and again when their files change": "model-load-thread-count model-load-retry-count",
    "request priorities order the work of all models": "rate-limit rate-limit-resource",
    "responses are not cached": "cache-config cache-directory response-cache-byte-size",
    "the engine sizes its own buffers": (
        "pinned-memory-pool-byte-size cuda-memory-pool-byte-size cuda-virtual-address-size model-load-gpu-limit "
        "grpc-infer-allocation-pool-size grpc-max-response-pool-size"
    ),
    "the engine checks the GPU itself": "min-supported-compute-capability enable-peer-access",
    "the set of metrics is fixed": "allow-gpu-metrics allow-cpu-metrics metrics-interval-ms metrics-config",
    "logs go to standard error; use --log-level": "log-info log-warning log-error log-file",
    "use --otlp-endpoint": "trace-config trace-file trace-level trace-rate trace-count trace-log-frequency",
    "gRPC keeps the server's own settings": (
        "grpc-keepalive-permit-without-calls grpc-http2-max-pings-without-data grpc-http2-max-ping-strikes "
        "grpc-max-connection-age-grace grpc-infer-response-compression-level"
    ),
    "an ONNX model reads no headers": "http-header-forward-pattern grpc-header-forward-pattern",
    "only Triton's cloud endpoints use it": (
        "sagemaker-port sagemaker-safe-port-range sagemaker-thread-count "
        "vertex-ai-port vertex-ai-thread-count vertex-ai-default-model"
    ),
    "the server's name is fixed": "id",
}
# Carrying on without one of these would leave a server less protected, or answering otherwise, than was asked for.
_REFUSED = {
    "use --tls-cert-file, --tls-key-file and --tls-client-ca-file, which protect HTTP too": (
        "grpc-use-ssl grpc-use-ssl-mutual grpc-server-cert grpc-server-key grpc-root-cert"
    ),
    "use --api-keys-file": "grpc-restricted-protocol http-restricted-api",
    "only the Open Inference Protocol is served": "allow-sagemaker allow-vertex-ai",
    "send tensors in the request": "allow-client-shm",
    "copy the configuration that you want to config.pbtxt": "model-config-name",
    "give every model a name of its own": "model-namespacing",
    "use --workers to share a port": "reuse-http-port reuse-grpc-port",
}


def _by_flag(table: dict[str, str]) -> dict[str, str]:
    return {f"--{name}": why for why, names in table.items() for name in names.split()}


NO_EFFECT, REFUSED = _by_flag(_NO_EFFECT), _by_flag(_REFUSED)
_OURS = {flag_of(name): field for name, field in FIELDS.items()}
_FOREIGN = {*NO_EFFECT, *REFUSED, *_RENAMED, *_MILLISECONDS, *_ADDRESSES, "--log-verbose"} - _OURS.keys()
_SWITCHES = {flag for flag, field in _OURS.items() if field.annotation is bool}


def translate(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Our arguments, and a note on each of Triton's that has no effect."""
    rest, ours, notes, addresses = deque(arguments), [], [], set()
    while rest and rest[0] != "--":
        flag, equals, value = (argument := rest.popleft()).partition("=")
        foreign = flag in _FOREIGN
        if not equals and rest and _next_is_its_value(flag, foreign, rest[0]):
            value = rest.popleft()
        if flag in _SWITCHES:
            ours.append(flag if _truth(flag, value or "true") else f"--no-{flag[2:]}")
        elif flag == "--log-format" and value:
            ours.append(f"{flag}={'text' if value in ('default', 'ISO8601') else value}")
        elif not foreign:
            ours.append(argument)
        elif flag in _RENAMED:
            ours.append(f"{_RENAMED[flag]}={value}")
        elif flag in _MILLISECONDS:
            ours.append(f"{_MILLISECONDS[flag]}={int(value) / 1000 if value.isdecimal() else value}")
        elif flag in _ADDRESSES:
            addresses.add((flag, value))
        elif flag == "--log-verbose":
            ours.extend([] if _TRUTH.get(value.lower()) is False else ["--log-level=debug"])
        elif flag in NO_EFFECT:
            notes.append(f"{flag} has no effect: {NO_EFFECT[flag]}")
        elif _TRUTH.get(value.lower()) is not False:
            raise SettingsError(f"Triton's {flag} is not supported; {REFUSED[flag]}")
    return [*ours, *_host(addresses), *rest], notes


def _next_is_its_value(flag: str, foreign: bool, following: str) -> bool:
    if flag in _SWITCHES or flag == "--disable-auto-complete-config":
        return following.lower() in _TRUTH
    return (foreign or flag == "--log-format") and not following.startswith("--")


def _truth(flag: str, value: str) -> bool:
    if value.lower() not in _TRUTH:
        raise SettingsError(f"{flag} takes true or false, not {value!r}")
    return _TRUTH[value.lower()]


def _host(addresses: set[tuple[str, str]]) -> list[str]:
    hosts = {host for _, host in addresses}
    # Opening the metrics port to a network must not open the models to it as well.
    if len(hosts) > 1 or {flag for flag, _ in addresses} == {"--metrics-address"}:
        raise SettingsError("all ports listen on one address; give it with --host")
    return [f"--host={host}" for host in hosts]
