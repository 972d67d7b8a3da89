"""The control socket, which carries administrative commands to a running daemon.

It is in the state directory with mode 0600, so kiosk clients cannot connect to it.
"""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final, Literal

import msgspec
from msgspec import Struct, field

from raspireader_pad.errors import PadError, ServiceError

# These values are a wire format: after an upgrade, the CLI may connect to a daemon of the previous release.
CONTROL_SOCKET_NAME = "control"
RELOAD_OP: Final = "reload"  # reload the configuration, the model and the profile
VALIDATE_MODEL_OP: Final = "vet"  # validate the model in `model_directory` against the daemon's configuration
LOAD_INSTALLED_MODEL_OP: Final = "follow"

_MAX_MESSAGE_BYTES = 1 << 16
_REPLY_TIMEOUT_S = 120.0
_CONNECTION_TIMEOUT_S = 5.0


class ControlCommand(Struct, frozen=True):
    op: Literal["reload", "vet", "follow"]
    model_directory: str = field(default="", name="folder")


class ControlReply(Struct, frozen=True):
    error: str | None = None
    model: str | None = None  # the digest of the model being served


def send_command(state_dir: Path, command: ControlCommand) -> ControlReply | None:
    """Return the reply, or None if no daemon runs on `state_dir`. Raises `ServiceError` on failure."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.settimeout(_REPLY_TIMEOUT_S)
        try:
            with _open_socket_address(state_dir) as address:
                connection.connect(address)
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        except PermissionError:
            raise ServiceError(f"permission denied on the control socket in {state_dir}; use sudo") from None
        try:
            connection.send(msgspec.json.encode(command))
            reply = msgspec.json.decode(connection.recv(_MAX_MESSAGE_BYTES), type=ControlReply)
        except (OSError, msgspec.DecodeError) as error:
            raise ServiceError(
                f"no valid reply on the control socket in {state_dir} ({error}); see raspireader-pad status"
            ) from error
    if reply.error:
        raise ServiceError(reply.error)
    return reply


class ControlSocket:
    """The listening socket. Create it only while holding the state directory's daemon lock."""

    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / CONTROL_SOCKET_NAME
        self._path.unlink(missing_ok=True)
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with _open_socket_address(state_dir) as address:
            self._listener.bind(address)
        self._path.chmod(0o600)
        self._listener.listen()

    def serve_command(self, handler: Callable[[ControlCommand], str | None], timeout_s: float) -> None:
        """Handle one command, if one arrives within `timeout_s`. `handler` returns the model digest."""
        with suppress(OSError, ValueError, msgspec.DecodeError):
            self._listener.settimeout(timeout_s)
            with self._listener.accept()[0] as connection:
                connection.settimeout(_CONNECTION_TIMEOUT_S)
                command = msgspec.json.decode(connection.recv(_MAX_MESSAGE_BYTES), type=ControlCommand)
                try:
                    reply = ControlReply(model=handler(command))
                except (PadError, OSError) as error:
                    reply = ControlReply(error=str(error)[:2000].encode(errors="replace").decode())
                connection.send(msgspec.json.encode(reply))

    def stop_listening(self) -> None:
        """Unblock `serve_command`, and accept no further connections."""
        self._listener.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._listener.close()
        self._path.unlink(missing_ok=True)


@contextmanager
def _open_socket_address(state_dir: Path) -> Iterator[str]:
    """Yield a socket path within the 107-byte limit, regardless of the length of `state_dir`."""
    directory_fd = os.open(state_dir, os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory_fd}/{CONTROL_SOCKET_NAME}"
    finally:
        os.close(directory_fd)
