"""Track the connections of a listening ZeroMQ socket, bound their number, and close those of revoked keys."""

import logging
import os
import resource
import socket
import struct
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import zmq

from raspireader_pad.config import Role
from raspireader_pad.service.authentication import CurveAuthenticator
from raspireader_pad.service.endpoints import Socket

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 2048  # for each endpoint
_PREFERRED_DESCRIPTOR_LIMIT = 65536
_MAX_SUBSCRIPTIONS_PER_CALL = 4096  # bounds the time that a flood takes from the event loop


@dataclass(eq=False)
class Connection:
    is_open: bool
    routing_id: bytes = b""
    client_key: str | None = None  # known over TCP, from the first message or subscription


def raise_descriptor_limit() -> None:
    """libzmq aborts the process if accepting an ipc connection fails for lack of a file descriptor."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    new_limit = max(soft_limit, min(hard_limit, _PREFERRED_DESCRIPTOR_LIMIT))
    resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))


class ConnectionTracker:
    """A ROUTER or PUB socket does not report its connections. Its monitor does, by file descriptor.

    With an `authenticator`, a publisher must be an XPUB socket, whose subscriptions reveal the clients' keys.
    """

    def __init__(self, server_socket: Socket, authenticator: CurveAuthenticator | None = None) -> None:
        self._server_socket = server_socket
        self._authenticator = authenticator
        self._enforced_roles = authenticator.roles if authenticator else {}
        self.monitor_socket = server_socket.get_monitor_socket(
            zmq.EVENT_ACCEPTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        )
        self._connections_by_fd: dict[int, Connection] = {}  # least recently used first
        self._fds_before_handshake: set[int] = set()
        # The rest is headroom for the connections that libzmq accepts before they can be closed.
        self._max_connections = min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        self._has_warned = False

    def close(self) -> None:
        self._server_socket.disable_monitor()
        self.monitor_socket.close(0)

    def process_events(self) -> None:
        """Register new and closed connections, and close those whose key has lost its role."""
        if not self._authenticator:
            self._read_monitor_events()
            return
        old_roles, roles = self._enforced_roles, self._authenticator.roles
        self._enforced_roles = roles
        self._read_monitor_events()  # after reading `roles`, to include every handshake under `old_roles`
        if self._server_socket.type == zmq.XPUB:
            self._identify_subscribers()
        if roles is old_roles:
            return
        if revoked_keys := {key for key, role in old_roles.items() if roles.get(key) != role}:
            for fd, connection in list(self._connections_by_fd.items()):
                # A client that has sent nothing may have any key. If it is still listed, it reconnects.
                if connection.client_key is None or connection.client_key in revoked_keys:
                    self._shut_down_connection(fd, connection)

    def identify_client(self, connection: Connection, frame: zmq.Frame) -> Role | None:
        """Return the role of the sender of `frame`, or None if its key has been revoked."""
        if not self._authenticator:
            return "kiosk"  # over ipc, the socket's permissions control access
        connection.client_key = str(frame.get("User-Id"))
        return self._enforced_roles.get(connection.client_key)

    def _identify_subscribers(self) -> None:
        for _ in range(_MAX_SUBSCRIPTIONS_PER_CALL):
            if not self._server_socket.poll(0):
                return
            frame = self._server_socket.recv(copy=False)
            self._read_monitor_events()
            with suppress(zmq.ZMQError):  # the unsubscription after a disconnection has no metadata
                fd = frame.get(zmq.SRCFD)
                if (connection := self._connections_by_fd.get(fd)) and not self.identify_client(
                    connection, frame
                ):
                    self._shut_down_connection(fd, connection)

    def _read_monitor_events(self) -> None:
        while self.monitor_socket.poll(0):
            event, fd = struct.unpack("=HI", self.monitor_socket.recv_multipart()[0])
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:  # this event names no descriptor
                self._fds_before_handshake.clear()
                continue
            self._connections_by_fd.pop(fd, Connection(is_open=False)).is_open = False
            if event == zmq.EVENT_ACCEPTED:
                self._connections_by_fd[fd] = Connection(is_open=True)
                self._fds_before_handshake.add(fd)

    def resolve_connection(self, routing_id: bytes, fd: int, *, has_handshake: bool) -> Connection:
        """Return the connection that a message came from.

        A client can send and disconnect, and another reuse its descriptor, before the message is read.
        """
        self.process_events()  # the sender's EVENT_ACCEPTED is already queued
        connection = self._connections_by_fd.get(fd)
        if connection is None or (has_handshake and fd in self._fds_before_handshake):
            return Connection(is_open=False)
        # Routing ids generated by ZeroMQ start with a zero byte and increase, which gives their order.
        if connection.routing_id not in (b"", routing_id):
            if connection.routing_id[:1] == routing_id[:1] == b"\0" and routing_id < connection.routing_id:
                return Connection(is_open=False)
            connection.is_open = False
            connection = Connection(is_open=True)
        connection.routing_id = routing_id
        del self._connections_by_fd[fd]
        self._connections_by_fd[fd] = connection
        return connection

    def close_excess_connections(
        self, protected: Container[Connection] = (), *, newest_first: bool = False
    ) -> None:
        """Enforce the limit, by default on the least recently used connections."""
        self.process_events()
        connections = self._connections_by_fd
        if (excess_count := len(connections) - self._max_connections) <= 0:
            return
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "an endpoint has over %d connections; a client may be leaking them", self._max_connections
            )
        fds = reversed(connections) if newest_first else iter(connections)
        for fd in list(islice((fd for fd in fds if connections[fd] not in protected), excess_count)):
            if connection := connections.get(fd):
                self._shut_down_connection(fd, connection)

    def _shut_down_connection(self, fd: int, connection: Connection) -> None:
        """libzmq has no call for this. It sees the end of the stream, and closes the descriptor."""
        with suppress(OSError):
            duplicate_fd = os.dup(fd)
            try:
                self._read_monitor_events()  # libzmq reports a disconnection before reusing its descriptor
                if connection.is_open:
                    connection.is_open = False
                    del self._connections_by_fd[fd]
                    with socket.socket(fileno=os.dup(duplicate_fd)) as stream:
                        stream.shutdown(socket.SHUT_RDWR)
            finally:
                os.close(duplicate_fd)
