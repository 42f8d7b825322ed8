"""Certificates for practice, and the incident of one that runs out."""

import ipaddress
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from remedis.sandbox.incidents import start_shop
from remedis.sandbox.servers import HOST, LocalServer, Sandbox
from remedis.server.conf import join_words

_LIFETIME = timedelta(days=90)


class PracticeAuthority:
    """A CA whose own certificate is the file `path`."""

    def __init__(self, path: Path) -> None:
        """Make a new key, and write the CA's certificate to `path`."""
        from cryptography.hazmat.primitives.asymmetric import ec

        self.path = path
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.issue(path, days_left=89)

    def issue(self, path: Path, days_left: float, address: str = HOST) -> None:
        """Write a certificate that this CA has signed to `path`, and its key beside it with the suffix .key.

        It is for the IP address `address`, and expires in `days_left` days.
        """
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes
        from cryptography.hazmat.primitives.asymmetric import ec
        from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

        is_own = path == self.path
        key = self._key if is_own else ec.generate_private_key(ec.SECP256R1())
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={file.stem}") for file in (self.path, path))
        end = datetime.now(UTC) + timedelta(days=days_left)
        certificate = (
            x509.CertificateBuilder(
                issuer, subject, key.public_key(), x509.random_serial_number(), end - _LIFETIME, end
            )
            .add_extension(x509.BasicConstraints(ca=is_own, path_length=None), critical=True)
            .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))]), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        path.write_bytes(certificate.public_bytes(Encoding.PEM))
        path.with_suffix(".key").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))

    def settings(self, certificate: Path, port: int) -> list[str]:
        """Return the config lines that make a server use this certificate on the TLS port `port`."""
        files = {"cert": certificate, "key": certificate.with_suffix(".key"), "ca-cert": self.path}
        lines = [join_words([f"tls-{kind}-file", str(path)]) for kind, path in files.items()]
        return [f"tls-port {port}", "tls-auth-clients no", *lines]


def cert_expiring(sandbox: Sandbox) -> Sequence[LocalServer]:
    """Start a TLS server whose loaded certificate expires in five days, and then renew only the file on disk."""
    authority = PracticeAuthority(sandbox.folder / "ca.crt")
    certificate = sandbox.folder / "shop.crt"
    authority.issue(certificate, days_left=5)
    server = start_shop(sandbox, *authority.settings(certificate, port := sandbox.free_port()))
    server.variables |= {"redis_port": port, "redis_tls": True, "redis_tls_ca": authority.path}
    authority.issue(certificate, days_left=89)
    return [server]
