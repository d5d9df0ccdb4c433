"""Messages that only one node can read, even if the machine in between knows the cluster's secret.

A node's id is a digest of its public key, so no other member can answer for it with its own key.
"""

import hashlib

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

KEY_BYTES = 32
_NONCE = bytes(12)  # Each message has a key of its own.


def public_key(private: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()


def id_of(public: bytes) -> str:
    return hashlib.sha256(public).hexdigest()[:16]


def seal(message: bytes, public: bytes) -> bytes:
    once = X25519PrivateKey.generate()
    sender = once.public_key().public_bytes_raw()
    return sender + _cipher(once, public, sender + public).encrypt(_NONCE, message, None)


def unseal(sealed: bytes, private: bytes) -> bytes:
    """Raises ValueError unless it was sealed for this key."""
    sender, body = sealed[:KEY_BYTES], sealed[KEY_BYTES:]
    own = X25519PrivateKey.from_private_bytes(private)
    try:
        return _cipher(own, sender, sender + public_key(private)).decrypt(_NONCE, body, None)
    except InvalidTag:
        raise ValueError("it was sealed for another key") from None


def _cipher(own: X25519PrivateKey, other: bytes, parties: bytes) -> ChaCha20Poly1305:
    shared = own.exchange(X25519PublicKey.from_public_bytes(other))
    return ChaCha20Poly1305(HKDF(SHA256(), 32, None, b"potluck seal 1" + parties).derive(shared))
