"""Parse endpoint addresses, and bind them without replacing another process's socket."""

import os
import re
import socket
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import zmq

from raspireader_pad.errors import ConfigError, ServiceError
from raspireader_pad.filesystem import FileLock

# A stored format: daemons of different releases must exclude each other.
ENDPOINT_LOCK_SUFFIX = ".lock"

Socket = zmq.Socket[bytes]


@dataclass(frozen=True)
class Endpoint:
    """A validated, normalised address: a socket path, or a host and port."""

    address: Path | tuple[str, int]

    @classmethod
    def parse(cls, text: str) -> Self:
        scheme, _, location = text.partition("://")
        # In ZeroMQ, @ and * select abstract and wildcard sockets, whose permissions cannot be set.
        if scheme == "ipc" and location and location[0] not in "@*" and "\0" not in location:
            path = Path(os.path.realpath(location))
            if (byte_count := len(os.fsencode(path))) > zmq.IPC_PATH_MAX_LEN:
                raise ConfigError(
                    f"socket path {path} is too long: {byte_count} bytes (maximum {zmq.IPC_PATH_MAX_LEN})"
                )
            return cls(path)
        if scheme == "tcp" and (address := _parse_host_and_port(location)):
            return cls(address)
        raise ConfigError(f"invalid endpoint {text!r}; expected ipc:///path/to/socket or tcp://ADDRESS:PORT")

    @property
    def is_local(self) -> bool:
        return isinstance(self.address, Path)

    def __str__(self) -> str:
        if isinstance(self.address, Path):
            return f"ipc://{self.address}"
        return "tcp://{}:{}".format(*self.address)

    def connect_socket(self, client_socket: Socket, options: Mapping[int, bytes]) -> None:
        for option, value in options.items():
            client_socket.set(option, value)
        client_socket.ipv6 = str(self).startswith("tcp://[")
        client_socket.connect(str(self))

    @contextmanager
    def reserve_address(self) -> Iterator[None]:
        """Lock the address, because an ipc bind silently replaces any existing file at the path."""
        if not isinstance(self.address, Path):
            yield  # the kernel rejects a second bind to a TCP port
            return
        path = self.address
        if path.exists() and not stat.S_ISSOCK(path.stat().st_mode):
            raise ServiceError(f"{path} exists and is not a socket; choose another endpoint")
        path.parent.mkdir(0o755, parents=True, exist_ok=True)
        with FileLock(Path(f"{path}{ENDPOINT_LOCK_SUFFIX}")) as lock:
            if not lock.acquire() or _is_listening(path):
                raise ServiceError(f"{self} is in use: another daemon is already running there")
            try:
                yield
            finally:
                path.unlink(missing_ok=True)

    def bind_socket(self, server_socket: Socket) -> None:
        """Bind the socket, with mode 0660 over ipc. Call this inside `reserve_address`."""
        server_socket.ipv6 = str(self).startswith("tcp://[")
        previous_umask = os.umask(0o117)  # a chmod after binding would race with connecting clients
        try:
            server_socket.bind(str(self))
        except zmq.ZMQError as error:
            raise ServiceError(f"cannot listen on {self}: {zmq.strerror(error.errno or 0)}") from error
        finally:
            os.umask(previous_umask)


def parse_listen_address(text: str) -> tuple[str, int]:
    """Parse ADDRESS:PORT into a host and port for the `socket` module."""
    if not (address := _parse_host_and_port(text)):
        raise ConfigError(f"invalid address {text!r}; expected ADDRESS:PORT, such as 127.0.0.1:9464")
    host, port = address
    return host.strip("[]").replace("*", "0.0.0.0"), port


def _parse_host_and_port(text: str) -> tuple[str, int] | None:
    match = re.fullmatch(
        r"(\*|\[[0-9a-fA-F:.]+\]|(?:[\w-]{1,63}\.)*[\w-]{1,63}):([0-9]{1,5})", text, re.ASCII
    )
    if not match or not 0 < int(match[2]) < 65536:
        return None
    return "127.0.0.1" if match[1] == "localhost" else match[1], int(match[2])


def _is_listening(path: Path) -> bool:
    """Distinguish a stale socket file from the socket of a process that does not use the lock file."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(str(path))
        except (FileNotFoundError, ConnectionRefusedError):
            return False
    return True
