"""A certificate authority of the tests' own, and servers that demand a client certificate from it."""

import ipaddress
import subprocess
from datetime import UTC, datetime, timedelta
from functools import cache

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class Authority:
    """`ca` is its certificate's file; `server` and `client` are each a certificate's file and a key's."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.ca, _ = self._issue("ca", self._key, x509.BasicConstraints(ca=True, path_length=None))
        self.server, self.client = self.issue("server"), self.issue("client")

    def issue(self, name, address="127.0.0.1"):
        held = x509.IPAddress(ipaddress.ip_address(address)) if address[0].isdigit() else x509.DNSName(address)
        names = x509.SubjectAlternativeName([held])
        return self._issue(name, ec.generate_private_key(ec.SECP256R1()), names)

    @property
    def variables(self):
        """For an inventory."""
        cert, key = self.client
        return {"redis_tls": True, "redis_tls_ca": self.ca, "redis_tls_cert": cert, "redis_tls_key": key}

    def serve(self, sandbox, *lines, certificate=None):
        """A server with `tls_port` beside its plain port, which stays for the test's own client."""
        if not _has_tls(sandbox.program):
            pytest.skip("this server was built without TLS")
        port, (cert, key) = sandbox.free_port(), certificate or self.server
        settings = [f"tls-port {port}", f"tls-cert-file {cert}", f"tls-key-file {key}", f"tls-ca-cert-file {self.ca}"]
        server = sandbox.server(*settings, *lines)
        server.tls_port = port
        return server

    def _issue(self, name, key, extension):
        def named(text):
            return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

        now, day, pem = datetime.now(UTC), timedelta(days=1), serialization.Encoding.PEM
        builder = x509.CertificateBuilder(
            named("ca"), named(name), key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        certificate = builder.add_extension(extension, critical=False).sign(self._key, hashes.SHA256())
        cert_file, key_file = self.folder / f"{name}.crt", self.folder / f"{name}.key"
        cert_file.write_bytes(certificate.public_bytes(pem))
        key_file.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
        return str(cert_file), str(key_file)


@cache
def _has_tls(program):
    """The second option is unknown to every build, so the server names the first bad one and never starts."""
    done = subprocess.run([program, "--tls-port", "0", "--no-such-option", "1"], capture_output=True, text=True)
    return "no-such-option" in done.stdout + done.stderr
