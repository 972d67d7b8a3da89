"""Write a key pair with fixed permissions."""

import os
from pathlib import Path

from raspireader_pad.errors import ConfigError
from raspireader_pad.filesystem import write_atomically


def write_key_pair(public_path: Path, public_key: bytes, secret_path: Path, secret_key: bytes) -> None:
    """Raise `ConfigError` if either path exists. The service can read the public key regardless of umask."""
    if existing_path := next((path for path in (secret_path, public_path) if os.path.lexists(path)), None):
        raise ConfigError(f"{existing_path} already exists; choose another name")
    write_atomically(secret_path, secret_key, mode=0o600)
    write_atomically(public_path, public_key)
    public_path.chmod(0o644)
