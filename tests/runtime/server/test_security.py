"""A server with an API key and a certificate from a private authority."""

import datetime
import json
import socket
import ssl

import openai
import pytest
import requests
import tritonclient.grpc as triton
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from tritonclient.utils import InferenceServerException

from latechunk import Client, LatechunkError, Tls, Unavailable
from latechunk.server.launcher.network import Certificate
from latechunk_cli import main
from support import start_server

API_KEY = "a key for tests"


def issue_certificate(directory, name, issuer=None, days=1):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    signer, signing_key = issuer or (subject, key)
    day = datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(
            signer, subject, key.public_key(), 1, now - 2 * day, now + days * day
        )
        .add_extension(x509.BasicConstraints(ca=not issuer, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        # Python's default context verifies strictly since 3.13, which requires these three.
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signing_key.public_key()),
            critical=False,
        )
        .add_extension(x509.KeyUsage(True, *[False] * 4, not issuer, *[False] * 3), critical=True)
        .sign(signing_key, hashes.SHA256())
    )
    pem, no_encryption = serialization.Encoding.PEM, serialization.NoEncryption()
    (directory / f"{name}.crt").write_bytes(certificate.public_bytes(pem))
    (directory / f"{name}.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, no_encryption)
    )
    return subject, key


@pytest.fixture(scope="module")
def pem_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pems")
    issue_certificate(directory, "localhost", issue_certificate(directory, "authority"))
    issue_certificate(directory, "untrusted")
    return directory


@pytest.fixture(scope="module")
def log():
    return []


@pytest.fixture(scope="module")
def server(models, pem_directory, log):
    certificate = Certificate(pem_directory / "localhost.crt", pem_directory / "localhost.key")
    options = {"api_port": 0, "api_key": API_KEY, "certificate": certificate, "log": log.append}
    with start_server(models.get_bundle("tiny", "int8"), http_port=0, **options) as server:
        yield server


def create_client(server, pem_directory, authority="authority", host="localhost", **options):
    return Client(
        f"{host}:{server.ports['grpc']}", tls=Tls(pem_directory / f"{authority}.crt"), **options
    )


@pytest.mark.parametrize(
    "options", [{"api_key": API_KEY}, {"headers": {"Authorization": f"Bearer {API_KEY}"}}]
)
def test_grpc_accepts_tls_and_api_key(server, pem_directory, options):
    assert create_client(server, pem_directory, **options).embed_queries(["in?"]).shape == (1, 2048)


def test_client_rejects_certificate_of_other_authority_or_name(server, pem_directory):
    invalid_options = [{"authority": "untrusted"}, {"host": "127.0.0.1"}]
    clients = [
        create_client(server, pem_directory, api_key=API_KEY, **options)
        for options in invalid_options
    ]
    for client in (*clients, Client(server.address), Client(f"grpcs://{server.address}")):
        with pytest.raises(Unavailable):
            client.embed_queries(["in?"])


@pytest.mark.parametrize("key", [None, "wrong", API_KEY[:-1]])
def test_every_port_requires_api_key(server, pem_directory, key):
    with pytest.raises(LatechunkError, match="API key is missing or wrong"):
        create_client(server, pem_directory, api_key=key).embed_queries(["in?"])

    headers = {"Authorization": f"Bearer {key}"} if key else {}
    api_url, verify = f"https://localhost:{server.ports['api']}", pem_directory / "authority.crt"
    body = {"model": "tiny", "input": "in?"}
    for path in ("embeddings", "contextualizedembeddings"):
        response = requests.post(f"{api_url}/v1/{path}", json=body, headers=headers, verify=verify)
        assert response.status_code == 401
    assert requests.get(f"{api_url}/v1/models", headers=headers, verify=verify).status_code == 401

    triton_url = f"http://127.0.0.1:{server.ports['http']}/v2/models/latechunk"
    texts = {"name": "texts", "datatype": "BYTES", "shape": [1], "data": ["in?"]}
    infer = {"inputs": [texts], "parameters": {"task": "queries"}}
    generate = {"texts": "in?", "parameters": {"task": "queries"}}
    for path, body in (("infer", infer), ("generate", generate)):
        response = requests.post(f"{triton_url}/{path}", json.dumps(body), headers=headers)
        assert "API key is missing or wrong" in response.text
    valid_headers = {"Authorization": f"Bearer {API_KEY}"}
    assert (
        "vectors_int8"
        in requests.post(f"{triton_url}/infer", json.dumps(infer), headers=valid_headers).text
    )


def test_http_api_accepts_tls_and_api_key(server, pem_directory):
    url, verify = f"https://localhost:{server.ports['api']}", str(pem_directory / "authority.crt")
    http_client = openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile=verify))
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=API_KEY, http_client=http_client)
    assert len(client.embeddings.create(model="tiny", input="in?").data) == 1
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    client.close()
    assert requests.get(f"{url}/ready", verify=verify).ok


def test_api_key_is_absent_from_command_lines_and_log(server, log):
    assert not any(API_KEY in " ".join(process.cmdline()) for process in server.processes)
    assert log
    assert not any(API_KEY in line for line in log)


def test_command_line_does_not_unlock_admin_apis(server, pem_directory):
    flags = dict(argument.partition("=")[::2] for argument in server.processes[0].cmdline())
    name, value = flags["--grpc-restricted-protocol"].split(":", 1)[1].split("=")
    address, authority = f"localhost:{server.ports['grpc']}", pem_directory / "authority.crt"
    with (
        triton.InferenceServerClient(address, ssl=True, root_certificates=authority) as client,
        pytest.raises(InferenceServerException, match="metadata size exceeds"),
    ):
        client.get_log_settings(headers={f"triton-grpc-protocol-{name}": value}, client_timeout=10)

    name, value = flags["--http-restricted-api"].split(":", 1)[1].split("=")
    with socket.create_connection(("127.0.0.1", server.ports["http"]), timeout=10) as connection:
        connection.sendall(f"GET /v2/logging HTTP/1.1\r\n{name}: {value}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 403")


def test_expired_certificate_fails_startup(models, tmp_path):
    issue_certificate(tmp_path, "localhost", days=-1)
    certificate = Certificate(tmp_path / "localhost.crt", tmp_path / "localhost.key")
    with pytest.raises(LatechunkError, match="expired"):
        start_server(models.get_bundle("tiny", "int8"), certificate=certificate).__enter__()


def test_serve_rejects_incomplete_tls_flags_and_empty_api_key(
    models, pem_directory, monkeypatch, capsys
):
    serve_arguments = [
        "serve",
        str(models.get_bundle("tiny", "int8")),
        "--tls-cert",
        str(pem_directory / "localhost.crt"),
    ]
    serve_arguments += [f"--{name}-port=0" for name in ("grpc", "http", "metrics", "api")]
    assert (
        main(serve_arguments)
        == main([*serve_arguments, "--tls-key", str(pem_directory / "untrusted.key")])
        == 1
    )
    monkeypatch.setenv("LATECHUNK_API_KEY", "\n")
    assert main([*serve_arguments, "--tls-key", str(pem_directory / "localhost.key")]) == 1
    errors = capsys.readouterr().err
    for message in ("go together", "cannot serve TLS", "LATECHUNK_API_KEY is empty"):
        assert message in errors
