"""A server's listening addresses, ports and TLS certificate."""

import ipaddress
import socket
import ssl
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509

from latechunk.client.connection import Tls
from latechunk.errors import LatechunkError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Certificate:
    """PEM files: the server's certificate with its chain, and its key."""

    chain: Path
    key: Path

    def create_client_tls(self) -> Tls:
        """Validate the files, and return the TLS options for the launcher's own client."""
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
                self.chain, self.key, password=""
            )
            extensions = x509.load_pem_x509_certificates(self.chain.read_bytes())[0].extensions
            names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
            name, *_ = (n.value for n in names if isinstance(n, x509.DNSName | x509.IPAddress))
        except (OSError, ValueError, x509.ExtensionNotFound) as error:
            raise LatechunkError(
                f"cannot serve TLS with {self.chain} and {self.key}: {error}"
            ) from error
        return Tls(self.chain, server_name=str(name).replace("*", "self"))


def resolve_host(name: str, loopback_only: bool) -> str:
    """Return the IPv4 address of `name`, which must be a loopback one if `loopback_only`."""
    try:
        host = ipaddress.ip_address(socket.gethostbyname(name))
    except OSError as error:
        raise LatechunkError(f"the host {name!r} has no IPv4 address: {error}") from error
    if loopback_only and not host.is_loopback:
        raise LatechunkError(
            f"refusing to listen on {name}: the Triton from PyPI is old and has known security "
            "flaws. To serve other machines, run latechunk in a current "
            "nvcr.io/nvidia/tritonserver image."
        )
    return str(host)


def is_port_open(host: str, port: int) -> bool:
    """Return whether a server that is bound to `host` accepts connections on `port`."""
    with socket.socket() as probe:
        return probe.connect_ex((get_local_address(host), port)) == 0


def get_local_address(host: str) -> str:
    """Return the address at which a local client reaches a server that is bound to `host`."""
    return LOOPBACK if host == "0.0.0.0" else host


def reserve_ports(host: str, ports: dict[str, int]) -> dict[str, int]:
    """Return `ports` with a free port on `host` for each 0, or raise if one is in use.

    Otherwise the readiness check could mistake another server on that port for this one.
    """
    reserved_ports = {}
    with ExitStack() as listeners:
        for name, port in ports.items():
            try:
                listener = listeners.enter_context(socket.create_server((host, port)))
            except (OSError, OverflowError) as error:
                raise LatechunkError(f"cannot use --{name}-port {port}: {error}") from error
            reserved_ports[name] = listener.getsockname()[1]
    return reserved_ports
