"""CURVE keys and client authentication, which TCP endpoints require. Key files are ZeroMQ certificates."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import zmq

from raspireader_pad.config import Config, Role
from raspireader_pad.errors import ConfigError
from raspireader_pad.key_files import write_key_pair
from raspireader_pad.service.endpoints import Endpoint, Socket

KeyFile = str | os.PathLike[str]
_ZAP_DOMAIN = "raspireader-pad"
_KIOSK_ONLY_ZAP_DOMAIN = "raspireader-pad-images"
_Z85_KEY_PATTERN = re.compile(r"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}")


def create_key_files(stem: Path) -> tuple[Path, Path]:
    """Write and return the public STEM.key and the secret STEM.key_secret. Never overwrites a file."""
    import tempfile

    from zmq.auth import create_certificates

    public_path, secret_path = Path(f"{stem}.key"), Path(f"{stem}.key_secret")
    stem.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=stem.parent) as staging_directory:
        public_key, secret_key = (
            Path(path).read_bytes() for path in create_certificates(staging_directory, "new")
        )
    write_key_pair(public_path, public_key, secret_path, secret_key)
    return public_path, secret_path


def is_literal_key(text: str) -> bool:
    """Return whether `text` is a key's 40 Z85 characters, rather than the path of its file."""
    return bool(_Z85_KEY_PATTERN.fullmatch(text)) and not os.path.exists(text)  # noqa: PTH110 (it never raises)


def load_public_key(key: KeyFile) -> bytes:
    """Return the public key. `key` is either its 40 Z85 characters or the path of a key file."""
    text = os.fspath(key)
    if is_literal_key(text):
        return _validate_key(text.encode(), text)
    return _validate_key(_load_certificate(key)[0], key)


def load_key_pair(path: KeyFile) -> tuple[bytes, bytes]:
    """Return the public key and the secret key in a .key_secret file."""
    public_key, secret_key = _load_certificate(path)
    if secret_key is None:
        raise ConfigError(f"{path} contains no secret key; pass the .key_secret file")
    return _validate_key(public_key, path), _validate_key(secret_key, path)


def build_client_options(
    endpoint: Endpoint, key: KeyFile | None, server_key: KeyFile | None
) -> dict[int, bytes]:
    """Return the socket options that a client needs to connect to `endpoint`."""
    if endpoint.is_local:
        return {}
    if key is None or server_key is None:
        raise ConfigError(
            f"{endpoint} needs both key (this client's secret key file)"
            " and server_key (the reader's public key)"
        )
    public_key, secret_key = load_key_pair(key)
    return {
        zmq.CURVE_PUBLICKEY: public_key,
        zmq.CURVE_SECRETKEY: secret_key,
        zmq.CURVE_SERVERKEY: load_public_key(server_key),
    }


def load_client_roles(config: Config) -> dict[str, Role]:
    """Return the role of each public key in `client_keys`."""
    roles: dict[str, Role] = {}
    for entry in config.list_client_keys():
        if roles.setdefault(load_public_key(entry.key).decode(), entry.role) != entry.role:
            raise ConfigError(f"client_keys lists the key {entry.key} as both kiosk and monitor")
    return roles


class CurveAuthenticator:
    """Encrypts the daemon's TCP sockets, and accepts only the clients in `client_keys`.

    `roles` is replaced whole and never mutated, so any thread may read it.
    """

    def __init__(self, config: Config) -> None:
        if not (config.server_key and config.client_keys):
            raise ConfigError(
                "TCP needs server_key and client_keys in the configuration, to encrypt fingerprint images"
                " and authenticate clients; create keys with: raspireader-pad keys NAME"
            )
        self._public_key, self._secret_key = load_key_pair(config.server_key)
        self._publishes_images = config.publish_images
        self.roles: Mapping[str, Role] = {}
        self.set_roles(load_client_roles(config))

    def set_roles(self, roles: Mapping[str, Role]) -> None:
        # The reader's own key is a monitor, so that `doctor` and `status` work on the reader.
        self.roles = {self._public_key.decode(): "monitor", **roles}

    @contextmanager
    def start_thread(self, context: zmq.Context[Socket]) -> Iterator[None]:
        """Run the ZAP handler thread for the duration of the `with` block."""
        from zmq.auth.thread import ThreadAuthenticator

        zap_handler = ThreadAuthenticator(context)
        for domain in _ZAP_DOMAIN, _KIOSK_ONLY_ZAP_DOMAIN:
            zap_handler.configure_curve_callback(domain, self)
        zap_handler.start()
        try:
            yield
        finally:
            zap_handler.stop()

    def callback(self, domain: str, key: bytes) -> bool:
        """Return whether the client with the public `key` may connect. pyzmq requires this method name."""
        role = self.roles.get(key.decode())
        return role == "kiosk" or (role == "monitor" and domain == _ZAP_DOMAIN)

    def configure_socket(self, server_socket: Socket) -> None:
        server_socket.curve_secretkey = self._secret_key
        server_socket.curve_server = True
        # All subscribers get the same frames, so an event socket that carries prints accepts no monitor.
        is_kiosk_only = self._publishes_images and server_socket.type != zmq.ROUTER
        server_socket.zap_domain = (_KIOSK_ONLY_ZAP_DOMAIN if is_kiosk_only else _ZAP_DOMAIN).encode()
        # Without this option, libzmq accepts every client key if the ZAP handler is missing.
        server_socket.set(zmq.ZAP_ENFORCE_DOMAIN, 1)
        # A client that loses power does not close its connection. Keepalive detects it in about 10 s.
        server_socket.tcp_keepalive, server_socket.tcp_keepalive_idle = 1, 4
        server_socket.tcp_keepalive_intvl, server_socket.tcp_keepalive_cnt = 2, 3


def _load_certificate(path: KeyFile) -> tuple[bytes, bytes | None]:
    from zmq.auth import load_certificate

    try:
        return load_certificate(Path(path))
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror or 'no such key file'}") from error
    except (ValueError, IndexError) as error:
        raise ConfigError(f"{path} is not a key file") from error


def _validate_key(key: bytes, source: KeyFile) -> bytes:
    try:
        zmq.curve_public(key)  # exercises ZeroMQ's own Z85 decoder
    except (zmq.ZMQError, ValueError) as error:
        raise ConfigError(f"{source} is not a valid key; expected 40 Z85 characters") from error
    return key
