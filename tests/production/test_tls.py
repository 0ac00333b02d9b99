import os
import ssl
import sys

import httpx
import pytest
import tritonclient.grpc as triton
import trustme
from pydantic import ValidationError
from tritonclient.utils import InferenceServerException

from tests.production.support import DEPLOY, body, first_value, ones, refusal
from tests.project.processes import run
from tests.server.support import PATIENCE, wait_until
from trunkline_server.api.rereading import SecretError
from trunkline_server.api.tls import Tls
from trunkline_server.settings import ServerSettings


def issue(folder):
    """A new CA, with a certificate for the server and one for a client."""
    folder.mkdir()
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    for name in ("server", "client"):
        leaf = authority.issue_cert("127.0.0.1")
        leaf.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
        leaf.private_key_pem.write_to_path(folder / f"{name}.key")
    return folder


def tls_flags(folder):
    return [f"--tls-cert-file={folder}/server.pem", f"--tls-key-file={folder}/server.key"]


def https(trusted, identity=None):
    context = ssl.create_default_context(cafile=trusted / "ca.pem")
    if identity:
        context.load_cert_chain(identity / "client.pem", identity / "client.key")
    return httpx.Client(verify=context, timeout=PATIENCE, trust_env=False)


def answers(server, trusted, identity=None):
    """Whether a new connection gets its answer, over HTTP and over gRPC."""
    try:
        with https(trusted, identity) as web:
            over_http = first_value(web.post(f"{server.url}/v2/models/double/infer", json=body())) == 2
    except httpx.TransportError:
        over_http = False
    own = {"private_key": identity / "client.key", "certificate_chain": identity / "client.pem"} if identity else {}
    try:
        with triton.InferenceServerClient(server.grpc, ssl=True, root_certificates=trusted / "ca.pem", **own) as client:
            return over_http, bool(client.infer("double", ones()).as_numpy("y")[0, 0] == 2)
    except InferenceServerException:
        return over_http, False


def test_tls_on_both_ports_and_nothing_in_the_clear(serve, models, web, tmp_path):
    ours = issue(tmp_path / "ours")
    server = serve(models, *tls_flags(ours), "--max-body-bytes=1MiB")
    assert server.url.startswith("https://")
    assert answers(server, ours) == (True, True)
    with pytest.raises(httpx.TransportError):
        web.get(f"http://{server.http}/v2")
    with triton.InferenceServerClient(server.grpc) as plain, pytest.raises(InferenceServerException):
        plain.is_server_live()
    with https(ours) as secure:
        url = f"{server.url}/v2/models/double/infer"
        assert len(secure.post(url, json=body(50_000)).json()["outputs"][0]["data"]) == 200_000
        assert "--max-body-bytes" in refusal(secure.post(url, content=bytes(20 << 20)), 413)
    assert server.stop() == 0
    assert [record for record in server.log if record.get("level") == "ERROR"] == []


def test_mutual_tls_and_renewal(serve, models, tmp_path):
    old, new, mounted = issue(tmp_path / "old"), issue(tmp_path / "new"), tmp_path / "mounted"
    mounted.symlink_to(old)
    server = serve(models, *tls_flags(mounted), f"--tls-client-ca-file={mounted}/ca.pem")
    assert answers(server, old, old) == (True, True)
    assert answers(server, old) == answers(server, old, new) == (False, False)
    # The container's health check has no certificate.
    run(sys.executable, DEPLOY / "healthcheck.py", env={"TRUNKLINE_METRICS_PORT": server.metrics.split(":")[1]})

    (tmp_path / "next").symlink_to(new)
    os.replace(tmp_path / "next", mounted)  # as Kubernetes renews a secret
    wait_until(lambda: answers(server, new, new) == (True, True))
    assert answers(server, new) == answers(server, new, old) == (False, False)


def test_unusable_files_are_named(tmp_path):
    folder = issue(tmp_path / "pki")
    certificate, key = folder / "server.pem", folder / "server.key"
    for files, cause in [
        ((certificate, folder / "client.key", None), r"client\.key: key values mismatch"),
        ((certificate, folder / "absent", None), "absent: No such file"),
        ((certificate, key, key), r"the client CA .*server\.key"),
    ]:
        with pytest.raises(SecretError, match=cause):
            Tls(*files)


@pytest.mark.parametrize("lone", ["tls_cert_file", "tls_key_file", "tls_client_ca_file"])
def test_half_of_the_settings_never_means_no_tls(lone):
    with pytest.raises(ValidationError, match="TLS needs both"):
        ServerSettings(**{lone: "a.pem"})
