"""What a certificate is good for: its names, its uses, and who has signed it."""

import ipaddress
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cryptography.x509 import Certificate


def holds(certificate: "Certificate", name: str) -> bool:
    """Return whether a certificate is valid for this host name or IP address.

    Its alternative names decide, with wildcards. Only a certificate without any is judged by its common name.
    """
    from cryptography import x509

    with suppress(x509.ExtensionNotFound):
        held = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        with suppress(ValueError):
            return ipaddress.ip_address(name) in held.get_values_for_type(x509.IPAddress)
        names = {each.lower() for each in held.get_values_for_type(x509.DNSName)}
        return bool(names & {name.lower(), re.sub(r"^[^.]+", "*", name.lower())})
    return any(each.value == name for each in certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME))


def is_signed(chain: Sequence["Certificate"], authorities: Sequence["Certificate"]) -> bool:
    """Return whether signatures lead from the first certificate, through any of the others, to an authority.

    A signer counts only while its own certificate is valid.
    """
    first, *others = chain
    if first in authorities or any(_has_signed(authority, first) for authority in authorities):
        return True
    signers = (other for other in dict.fromkeys(others) if _has_signed(other, first))
    return any(is_signed([signer, *(other for other in others if other != signer)], authorities) for signer in signers)


def leads_to_a_root(chain: Sequence["Certificate"], authorities: Sequence["Certificate"]) -> bool:
    """Return whether a server with these CAs accepts the chain: its signatures must lead to a self-signed one of them.

    An intermediate CA is not enough for a server, though it is for some clients.
    """
    return is_signed([*chain, *authorities], [each for each in authorities if each.subject == each.issuer])


def _has_signed(issuer: "Certificate", certificate: "Certificate") -> bool:
    """Return whether this issuer has signed the certificate, and is itself valid now."""
    from cryptography.exceptions import InvalidSignature

    with suppress(ValueError, TypeError, InvalidSignature):
        certificate.verify_directly_issued_by(issuer)
        return issuer.not_valid_before_utc <= datetime.now(UTC) <= issuer.not_valid_after_utc
    return False


def fits_a_client(certificate: "Certificate") -> bool:
    """Return whether the certificate's extended key usage, if it has one, allows client authentication."""
    from cryptography import x509

    with suppress(x509.ExtensionNotFound):
        uses = certificate.extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
        return x509.OID_CLIENT_AUTH in uses
    return True


def names_in(certificate: "Certificate") -> list[str]:
    """Return the host names and IP addresses among a certificate's alternative names."""
    from cryptography import x509

    with suppress(x509.ExtensionNotFound):
        held = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        return [*held.get_values_for_type(x509.DNSName), *map(str, held.get_values_for_type(x509.IPAddress))]
    return []
