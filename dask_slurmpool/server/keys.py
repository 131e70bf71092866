"""TLS keys made for one cluster."""

import datetime
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from distributed.security import Security


def make_keys() -> Security:
    """Like `Security.temporary`, with an elliptic key: far quicker to make and to use than RSA."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "dask-internal")])
    now = datetime.datetime.now(datetime.UTC)
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(days=1),  # nodes' clocks may be behind
        not_valid_after=now + datetime.timedelta(days=3650),
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    public = certificate.public_bytes(pem).decode()
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ).decode()
    return Security(**_for_roles(public, public, private, ("client", "scheduler", "worker")))


def pack(security: Security, role: str) -> dict[str, Any] | None:
    """What a process in that role needs, as text, to be a worker or a client."""
    tls = security.get_tls_config_for_role(role)
    if not tls["cert"]:
        return None
    authority, certificate, key = (
        item if item is None or "\n" in item else Path(item).expanduser().read_text()
        for item in (tls["ca_file"], tls["cert"], tls["key"])
    )
    packed = _for_roles(authority, certificate, key, ("client", "worker"))
    return packed | {"tls_ciphers": tls["ciphers"]}


def _for_roles(
    authority: Any, certificate: Any, key: Any, roles: tuple[str, ...]
) -> dict[str, Any]:
    return {
        "require_encryption": True,
        "tls_ca_file": authority,
        **{f"tls_{role}_cert": certificate for role in roles},
        **{f"tls_{role}_key": key for role in roles},
    }
