"""Keys and certificates derived from the cluster secret. They live in memory only.

Anyone who connects sees a node's certificate, so it names nothing, and the secret is stretched to
make guessing it from the signature slow. Certificates are valid at every date, so clocks don't
matter.
"""

import hmac
from datetime import UTC, datetime
from typing import Literal

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_AUTHORITY = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Potluck cluster")])
_NODE = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Potluck node")])


class Credentials:
    def __init__(self, secret: str) -> None:
        stretch = Scrypt(salt=b"potluck cluster secret 1", length=32, n=1 << 15, r=8, p=1)
        self._root = stretch.derive(secret.encode())
        self._authority = Ed25519PrivateKey.from_private_bytes(self.mac("authority", b""))
        key = Ed25519PrivateKey.generate()
        uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        self.authority_pem = self._sign(_AUTHORITY, self._authority, x509.BasicConstraints(True, 0))
        self.certificate_pem = self._sign(_NODE, key, x509.ExtendedKeyUsage(uses))
        self.key_pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())

    def mac(self, purpose: Literal["authority", "listener", "mdns"], message: bytes) -> bytes:
        return hmac.digest(self._root, purpose.encode() + b"\0" + message, "sha256")

    def classify(self, certificate_der: bytes) -> Literal["ours", "another cluster's", "foreign"]:
        try:
            certificate = x509.load_der_x509_certificate(certificate_der)
            if certificate.issuer != _AUTHORITY:
                return "foreign"
            public = self._authority.public_key()
            public.verify(certificate.signature, certificate.tbs_certificate_bytes)
        except InvalidSignature:
            return "another cluster's"
        except (ValueError, x509.InvalidVersion):
            return "foreign"
        return "ours"

    def _sign(self, name: x509.Name, key: Ed25519PrivateKey, role: x509.ExtensionType) -> bytes:
        return (
            x509.CertificateBuilder()
            .subject_name(name)
            .issuer_name(_AUTHORITY)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(datetime(1970, 1, 1, tzinfo=UTC))
            .not_valid_after(datetime(9999, 12, 31, tzinfo=UTC))
            .add_extension(role, critical=True)
            .sign(self._authority, None)
            .public_bytes(Encoding.PEM)
        )
