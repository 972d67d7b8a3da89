"""Ed25519 signatures of models.

A signature covers the full SHA-256 of a model's SHA256SUMS, and so every file that is loaded. Each signer has
its own file, KEY_ID.sig, in the model directory. `cryptography` is imported lazily: it costs resident memory.
"""

import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from raspireader_pad.errors import ConfigError, ModelError
from raspireader_pad.filesystem import read_bounded, write_atomically
from raspireader_pad.key_files import write_key_pair

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

_SIGNATURE_NAME_PATTERN = re.compile(r"[0-9a-f]{16}\.sig")
_SIGNATURE_BYTES = 64
_MAX_KEY_BYTES = 1 << 14


def create_signing_key(stem: Path) -> tuple[Path, Path]:
    """Write and return the public STEM.pub and the private STEM.pem. Never overwrites a file."""
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key, encoding = Ed25519PrivateKey.generate(), serialization.Encoding.PEM
    public_path, private_path = Path(f"{stem}.pub"), Path(f"{stem}.pem")
    write_key_pair(
        public_path,
        key.public_key().public_bytes(encoding, serialization.PublicFormat.SubjectPublicKeyInfo),
        private_path,
        key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )
    return public_path, private_path


def write_signature(directory: Path, sha256: str, private_key_path: Path) -> str:
    """Sign the model in `directory`, whose full digest is `sha256`, and return the key's id."""
    key = _load_private_key(private_key_path)
    key_id = compute_key_id(key.public_key())
    signature_path = directory / f"{key_id}.sig"
    signature_path.unlink(missing_ok=True)  # a symlink in a received model must not redirect the write
    write_atomically(signature_path, key.sign(_build_message(sha256)))
    signature_path.chmod(0o644)
    return key_id


def verify_signature(directory: Path, sha256: str, model_keys: Sequence[str]) -> None:
    """Raise `ModelError` unless one of the public key files `model_keys` signed the full digest `sha256`."""
    from cryptography.exceptions import InvalidSignature

    keys = {compute_key_id(key): key for key in map(load_verification_key, model_keys)}
    signature_paths = list_signature_files(directory)
    trusted_paths = [path for path in signature_paths if path.stem in keys]
    for path in trusted_paths:
        with suppress(InvalidSignature, OSError):
            keys[path.stem].verify(read_bounded(path, _SIGNATURE_BYTES), _build_message(sha256))
            return
    if trusted_paths:
        raise ModelError(
            f"model {sha256[:16]} does not match its signature by the key {trusted_paths[0].stem}:"
            " it was changed after signing; copy it again from its source"
        )
    signers = ", ".join(path.stem for path in signature_paths)
    raise ModelError(
        f"model {sha256[:16]} is {f'signed only by {signers}' if signers else 'not signed'}, and model_keys"
        f" requires a signature by {' or '.join(keys)}; see raspireader-pad model sign"
    )


def list_signature_files(directory: Path) -> list[Path]:
    paths = sorted(directory.iterdir())
    return [path for path in paths if _SIGNATURE_NAME_PATTERN.fullmatch(path.name) and path.is_file()]


def compute_key_id(key: "Ed25519PublicKey") -> str:
    return hashlib.sha256(key.public_bytes_raw()).hexdigest()[:16]


def load_verification_key(path: str | os.PathLike[str]) -> "Ed25519PublicKey":
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
    from cryptography.hazmat.primitives.serialization import load_pem_public_key

    with suppress(ValueError, UnsupportedAlgorithm):
        if isinstance(key := load_pem_public_key(_read_key_file(Path(path))), Ed25519PublicKey):
            return key
    raise ConfigError(f"{path} is not an Ed25519 public key; expected the .pub file from model keygen")


def _load_private_key(path: Path) -> "Ed25519PrivateKey":
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    with suppress(ValueError, TypeError, UnsupportedAlgorithm):  # TypeError: the key needs a password
        if isinstance(key := load_pem_private_key(_read_key_file(path), None), Ed25519PrivateKey):
            return key
    raise ConfigError(
        f"{path} is not an unencrypted Ed25519 private key; expected the .pem file from model keygen"
    )


def _read_key_file(path: Path) -> bytes:
    try:
        return read_bounded(path, _MAX_KEY_BYTES)
    except OSError as error:
        raise ConfigError(f"cannot read the key {path}: {error.strerror}") from error


def _build_message(sha256: str) -> bytes:
    """A stored format. The prefix keeps a signature made for another purpose from being valid here."""
    return f"raspireader-pad model {sha256}".encode()
