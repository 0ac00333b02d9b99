"""One certificate, and one rule for client certificates, for both protocols. New connections see renewed files."""

import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc

from trunkline_server.api.rereading import Rereading, SecretError
from trunkline_server.settings import ServerSettings


@dataclass(frozen=True)
class _Identity:
    http: ssl.SSLContext
    grpc: grpc.ServerCertificateConfiguration


class Tls:
    def __init__(self, certificate: Path, key: Path, client_ca: Path | None) -> None:
        self._mutual = client_ca is not None
        paths = [certificate, key, *([client_ca] if client_ca else [])]
        self._identity = Rereading(paths, lambda: _read(certificate, key, client_ca))

    @classmethod
    def of(cls, settings: ServerSettings) -> "Tls | None":
        if not (settings.tls_cert_file and settings.tls_key_file):
            return None
        return cls(settings.tls_cert_file, settings.tls_key_file, settings.tls_client_ca_file)

    def http_context(self) -> ssl.SSLContext:
        def use_current(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
            connection.context = self._identity.current().http

        first = self._identity.current().http
        first.sni_callback = use_current  # called in every handshake, with or without a server name
        return first

    def grpc_credentials(self) -> grpc.ServerCredentials:
        given = self._identity.current()

        def if_renewed() -> grpc.ServerCertificateConfiguration | None:
            nonlocal given
            before, given = given, self._identity.current()
            return None if given is before else given.grpc

        return grpc.dynamic_ssl_server_credentials(given.grpc, if_renewed, require_client_authentication=self._mutual)


def _read(certificate: Path, key: Path, client_ca: Path | None) -> _Identity:
    def refuse_to_prompt() -> str:
        raise OSError("the key is protected by a password")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    # A resumed session would outlive a change of the client CA.
    context.options |= ssl.OP_NO_TICKET
    context.num_tickets = 0
    files = f"the certificate {certificate} with the key {key}"
    try:
        pair = key.read_bytes(), certificate.read_bytes()
        context.load_cert_chain(certificate, key, refuse_to_prompt)
        if client_ca:
            files = f"the client CA {client_ca}"
            context.load_verify_locations(client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
        roots = client_ca.read_bytes() if client_ca else None
    except ssl.SSLError as error:
        raise SecretError(f"cannot use {files}: {(error.reason or 'not PEM').replace('_', ' ').lower()}") from None
    except OSError as error:
        raise SecretError(f"cannot use {files}: {error.strerror or error}") from None
    return _Identity(context, grpc.ssl_server_certificate_configuration([pair], roots))
