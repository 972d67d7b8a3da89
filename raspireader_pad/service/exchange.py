"""One request and its reply on a socket of its own: the logic that `Client` and `AsyncClient` share.

An exchange is a generator that never blocks. It yields poll flags when its driver must wait for the socket,
then any `Guidance`, and finally the reply. Closing it early cancels the request.
"""

import math
import os
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from numbers import Real
from pathlib import Path
from typing import Any, get_args

import msgspec
import zmq

from raspireader_pad.config import DEFAULT_ENDPOINT
from raspireader_pad.errors import ConfigError, ServiceError
from raspireader_pad.service import messages
from raspireader_pad.service.authentication import KeyFile, build_client_options
from raspireader_pad.service.endpoints import Endpoint, Socket
from raspireader_pad.service.messages import (
    MAX_ID_LENGTH,
    MAX_QUALITY,
    MAX_TIMEOUT_S,
    SCORING_GRACE_S,
    Guidance,
    Status,
    VerifyRequest,
)
from raspireader_pad.verdict import DEFAULT_LEVEL, ImageFormat, Level, Result, select_stricter_level

POLL_INTERVAL_MS = 50  # between checks for cancellation and disconnection
CLOSED_MESSAGE = "the client is closed"
_CANCEL_LINGER_MS = 200

type Exchange[T] = Generator[int | Guidance | T]


def build_verify_request(
    timeout: float,
    press: bool,
    level: Level | None,
    request_id: str | None,
    image_format: ImageFormat,
    min_quality: int,
    *,
    guidance: bool,
) -> VerifyRequest:
    """Raise `ConfigError` for an invalid argument of `verify`."""
    if not isinstance(timeout, Real) or not 0 <= timeout <= MAX_TIMEOUT_S:
        raise ConfigError(f"timeout must be from 0 to {MAX_TIMEOUT_S} seconds, got {timeout!r}")
    if level is not None:
        _require_choice("level", level, get_args(Level))
    _require_choice("image_format", image_format, get_args(ImageFormat))
    if type(min_quality) is not int or not 0 <= min_quality <= MAX_QUALITY:
        raise ConfigError(f"min_quality must be an integer from 0 to {MAX_QUALITY}, got {min_quality!r:.80}")
    request_id = _generate_request_id() if request_id is None else request_id
    if not isinstance(request_id, str) or not 0 < len(request_id) <= MAX_ID_LENGTH:
        actual = f"{len(request_id)} characters" if isinstance(request_id, str) else f"{request_id!r:.80}"
        raise ConfigError(f"id must be a string of 1 to {MAX_ID_LENGTH} characters, got {actual}")
    return VerifyRequest(
        v=1,
        id=request_id,
        timeout_ms=math.ceil(timeout * 1000),
        mode="press" if press else "touch",
        level=level,
        guidance=guidance,
        image_format=image_format,
        min_quality=min_quality,
    )


class BaseClient:
    """Each call waits up to `connect_timeout` seconds for a connection. It raises `ServiceError` if it gets
    no valid verdict; a simulated verdict is valid only if `allow_simulated` is set.

    Over TCP, `key` is this client's .key_secret file, and `server_key` the reader's public key or its file.
    """

    def __init__(
        self,
        endpoint: str = DEFAULT_ENDPOINT,
        *,
        allow_simulated: bool = False,
        connect_timeout: float = 2.0,
        key: KeyFile | None = None,
        server_key: KeyFile | None = None,
    ) -> None:
        self._endpoint = Endpoint.parse(endpoint)
        self._socket_options = build_client_options(self._endpoint, key, server_key)
        self._allow_simulated = allow_simulated
        self._connect_timeout_s = connect_timeout
        self._context: zmq.Context[Any] = zmq.Context()
        self._is_closed = False

    @contextmanager
    def _open_socket[S: zmq.Socket[Any]](self, socket_class: type[S]) -> Iterator[S]:
        """Open a socket for a single request, so that a late reply cannot reach a later request."""
        self._require_open()
        try:
            with self._context.socket(zmq.DEALER, socket_class) as socket:
                socket.linger = 0
                socket.immediate = True  # do not queue a request while disconnected
                self._endpoint.connect_socket(socket, self._socket_options)
                yield socket
        except zmq.ZMQError as error:
            raise ServiceError(CLOSED_MESSAGE if self._is_closed else str(error)) from error

    def _exchange_verdict(
        self, socket: Socket, request: VerifyRequest, cancel: threading.Event | None = None
    ) -> Exchange[Result]:
        yield from self._send_request(socket, request)
        send_time, timeout_s = time.monotonic(), request.timeout_ms / 1000 + SCORING_GRACE_S + 1
        try:
            while True:
                while not self._is_reply_readable(socket, send_time, timeout_s):
                    if cancel and cancel.is_set():
                        _cancel_request(socket, request.id)
                        cancel = None
                    yield zmq.POLLIN
                payload, *attachments = socket.recv_multipart()
                if not request.guidance or "hint" not in _decode_payload(payload, dict[str, msgspec.Raw]):
                    break
                yield _decode_reply(payload, Guidance, request.id)
        except BaseException:  # an abandoned request must not consume the next finger
            _cancel_request(socket, request.id)
            raise
        result = (reply := _decode_reply(payload, messages.VerdictMessage, request.id)).to_result(attachments)
        if reply.simulated and not self._allow_simulated:
            raise ServiceError(
                "the verdict is simulated and is not valid for a real finger;"
                " for testing, pass --allow-simulated or allow_simulated=True"
            )
        _require_options_applied(request, reply)
        yield result

    def _exchange_status(self, socket: Socket, timeout_s: float) -> Exchange[Status]:
        request_id = _generate_request_id()
        yield from self._send_request(socket, messages.StatusRequest(v=1, id=request_id))
        send_time = time.monotonic()
        while not self._is_reply_readable(socket, send_time, timeout_s):
            yield zmq.POLLIN
        yield _decode_reply(socket.recv_multipart()[0], Status, request_id)

    def _send_request(self, socket: Socket, request: msgspec.Struct) -> Iterator[int]:
        deadline = time.monotonic() + self._connect_timeout_s
        while True:
            self._require_open()
            with suppress(zmq.Again):
                socket.send(msgspec.json.encode(request), zmq.NOBLOCK)
                return
            if time.monotonic() >= deadline:
                raise self._build_connection_error()
            yield zmq.POLLOUT

    def _is_reply_readable(self, socket: Socket, send_time: float, timeout_s: float) -> bool:
        """Raise `ServiceError` if no reply can arrive in time."""
        self._require_open()
        events = socket.poll(0, zmq.POLLIN | zmq.POLLOUT)
        if events & zmq.POLLIN:
            return True
        if not events:
            raise ServiceError(f"the daemon at {self._endpoint} closed the connection before replying")
        if time.monotonic() > send_time + timeout_s:
            raise ServiceError(
                f"the request to the daemon at {self._endpoint} timed out after {timeout_s:g} s"
            )
        return False

    def _require_open(self) -> None:
        if self._is_closed:
            raise ServiceError(CLOSED_MESSAGE)

    def _build_connection_error(self) -> ServiceError:
        advice = (
            "permission denied on the socket: join its group (for the service, raspireader-kiosk)"
            if self._is_permission_denied()
            else "is it running?"
        )
        if not self._endpoint.is_local:
            advice += " Are both keys correct, and is this client's key in client_keys?"
        return ServiceError(
            f"cannot connect to the daemon at {self._endpoint}"
            f" (timeout {self._connect_timeout_s:g} s); {advice}"
        )

    def _is_permission_denied(self) -> bool:
        address = self._endpoint.address
        try:
            return isinstance(address, Path) and address.exists() and not os.access(address, os.W_OK)
        except PermissionError:
            return True


def _generate_request_id() -> str:
    return os.urandom(16).hex()


def _require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ConfigError(f"{name} must be one of {', '.join(choices)}, got {value!r:.80}")


def _require_options_applied(request: VerifyRequest, reply: messages.VerdictMessage) -> None:
    """A daemon of an earlier release ignores the fields that it does not know."""
    level = reply.level or DEFAULT_LEVEL
    if reply.score is not None and select_stricter_level(level, request.level) != level:
        raise ServiceError(f"the daemon judged at the level {level}, expected {request.level}; upgrade it")
    if image := reply.image:
        if image.format != request.image_format:
            raise ServiceError(f"the daemon sent {image.format}, expected {request.image_format}; upgrade it")
        if (image.quality or 0) < request.min_quality:
            raise ServiceError(f"the daemon did not apply min_quality {request.min_quality}; upgrade it")


def _cancel_request(socket: Socket, request_id: str) -> None:
    with suppress(zmq.ZMQError):
        socket.send(msgspec.json.encode(messages.CancelRequest(v=1, id=request_id)), zmq.NOBLOCK)
        socket.linger = _CANCEL_LINGER_MS


def _decode_payload[T](payload: bytes, payload_type: type[T]) -> T:
    try:
        return msgspec.json.decode(payload, type=payload_type)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ServiceError(f"the daemon's reply cannot be decoded: {error}") from error


def _decode_reply[T: messages.Message](payload: bytes, reply_type: type[T], request_id: str) -> T:
    reply = _decode_payload(payload, reply_type)
    if reply.id != request_id:
        raise ServiceError(f"the daemon's reply has id {reply.id!r:.300}, expected {request_id!r}")
    return reply
