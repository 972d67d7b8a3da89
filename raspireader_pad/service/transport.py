"""The ZeroMQ sockets: a ROUTER for requests and replies, and a PUB and SUB pair for events."""

import re
import uuid
from collections import Counter
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import zmq

from raspireader_pad.config import Role
from raspireader_pad.errors import ServiceError
from raspireader_pad.service.authentication import CurveAuthenticator, KeyFile, build_client_options
from raspireader_pad.service.connections import Connection, ConnectionTracker
from raspireader_pad.service.endpoints import Endpoint, Socket
from raspireader_pad.service.messages import EventMetadata, Message

MAX_ENVELOPE_FRAMES = 8
_MAX_ROUTING_ID_BYTES = 255
# Above this size ZeroMQ closes the connection without a reply. Up to it, the sender gets an error reply.
MAX_FRAME_BYTES = 4 << 20

Topic = Literal["verdict", "guidance", "health"]


@dataclass(frozen=True)
class Sender:
    """The return address of a request."""

    envelope: tuple[bytes, ...]
    # A REQ socket cannot send again until it gets a reply, so its cancel must come from another socket.
    is_req_socket: bool
    connection: Connection
    identity: str | None = None  # as authenticated by the kernel or by CURVE
    role: Role | None = "kiosk"  # None if the key has been revoked

    @property
    def is_disconnected(self) -> bool:
        return not self.connection.is_open


class RequestSocket:
    """Wraps a ROUTER socket, and tracks which senders are still connected."""

    def __init__(self, router: Socket, authenticator: CurveAuthenticator | None = None) -> None:
        router.maxmsgsize = MAX_FRAME_BYTES
        router.rcvhwm = 8
        self.socket = router
        self._connections = ConnectionTracker(router, authenticator)
        self.monitor_socket = self._connections.monitor_socket

    def close(self) -> None:
        self._connections.close()
        self.socket.close()

    def limit_connections(self, waiting_senders: Iterable[Sender] = ()) -> None:
        """Register disconnections, and close the longest idle connections beyond the limit."""
        self._connections.close_excess_connections({sender.connection for sender in waiting_senders})

    def receive_request(self) -> tuple[Sender, list[bytes]]:
        """Return the next message's sender and its body, which has at least one frame."""
        routing_id = self.socket.recv()
        first_frame = self.socket.recv(copy=False)
        frames = [first_frame.bytes]
        while self.socket.rcvmore:
            frame = self.socket.recv()
            if len(frames) < MAX_ENVELOPE_FRAMES + 2:  # enough to detect a body of multiple frames
                frames.append(frame)
        body_index = _count_envelope_frames(frames)
        socket_type = _get_property(first_frame, "Socket-Type")
        connection = self._connections.resolve_connection(
            routing_id, first_frame.get(zmq.SRCFD), has_handshake=socket_type is not None
        )
        envelope = (routing_id, *frames[:body_index])
        role = self._connections.identify_client(connection, first_frame)
        sender = Sender(envelope, socket_type == "REQ", connection, _get_identity(first_frame), role)
        return sender, frames[body_index:]

    def send_reply(self, sender: Sender, message: Message, image: bytes | None = None) -> None:
        """Send without blocking. The message is dropped if the client is disconnected or slow."""
        frames = [*sender.envelope, msgspec.json.encode(message), *([image] if image else [])]
        self._connections.process_events()
        if not sender.is_disconnected:  # a later connection may have the same routing id
            self.socket.send_multipart(frames, zmq.NOBLOCK)


class EventPublisher:
    """Wraps a PUB socket, and adds `EventMetadata` to each event."""

    def __init__(self, socket: Socket, authenticator: CurveAuthenticator | None = None) -> None:
        socket.maxmsgsize = 1024  # subscribers send only topic names
        socket.sndhwm = 200  # bounds the events, with their images, that are buffered for a slow subscriber
        self._socket = socket
        self._event_counts: Counter[Topic] = Counter()
        self._connections = ConnectionTracker(socket, authenticator)
        self.monitor_socket = self._connections.monitor_socket
        self.boot_id = uuid.uuid4().hex

    def close(self) -> None:
        self._connections.close()
        self._socket.close()

    def limit_connections(self) -> None:
        """Close the newest connections beyond the limit, since all subscribers are equally idle."""
        self._connections.close_excess_connections(newest_first=True)

    def publish_event(self, topic: Topic, message: Message, image: bytes | None = None) -> None:
        self._connections.process_events()  # disconnects the subscribers of a key that was just revoked
        self._event_counts[topic] += 1
        metadata = EventMetadata(
            boot_id=self.boot_id, seq=self._event_counts.total(), topic_seq=self._event_counts[topic]
        )
        payload = msgspec.json.encode(msgspec.to_builtins(message) | msgspec.to_builtins(metadata))
        self._socket.send_multipart([topic.encode(), payload, *([image] if image else [])])


def subscribe_to_events(
    endpoint: str, *, key: KeyFile | None = None, server_key: KeyFile | None = None
) -> Generator[tuple[str, dict[str, Any]]]:
    """Yield the topic and fields of each event, without its image, until the generator is closed."""
    parsed_endpoint = Endpoint.parse(endpoint)
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.linger = 0
        socket.subscribe(b"")
        parsed_endpoint.connect_socket(socket, build_client_options(parsed_endpoint, key, server_key))
        while True:
            frames = socket.recv_multipart()
            try:
                event = frames[0].decode(), msgspec.json.decode(frames[1], type=dict[str, Any])
            except (IndexError, ValueError, msgspec.DecodeError) as error:
                raise ServiceError(
                    f"{parsed_endpoint} sent an invalid event; expected a topic frame and a JSON object frame"
                ) from error
            yield event


def _count_envelope_frames(frames: list[bytes]) -> int:
    """Count the frames up to and including the empty delimiter; 0 if a DEALER sent no envelope."""
    for frame_count, frame in enumerate(frames[:-1][:MAX_ENVELOPE_FRAMES], 1):
        if not frame:
            return frame_count
        if len(frame) > _MAX_ROUTING_ID_BYTES:
            break
    return 0


def _get_identity(frame: zmq.Frame) -> str | None:
    address = _get_property(frame, "Peer-Address")
    # Over ipc there is no ZAP handler, so a User-Id would be the client's own claim.
    if credentials := re.fullmatch(r"localhost:(\d+):(\d+):(\d+)", address or ""):  # from SO_PEERCRED
        return "uid={} gid={} pid={}".format(*credentials.groups())
    if public_key := _get_property(frame, "User-Id"):
        return f"key={public_key} address={address}"
    return address


def _get_property(frame: zmq.Frame, name: str) -> str | None:
    try:
        return str(frame.get(name))
    except (zmq.ZMQError, UnicodeDecodeError):  # peers older than ZeroMQ 4 send no metadata
        return None
