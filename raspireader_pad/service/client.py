"""The daemon's blocking Python client. It imports neither an imaging library nor asyncio."""

import threading
from collections.abc import Callable
from contextlib import closing
from typing import Self

import zmq

from raspireader_pad.service.endpoints import Socket
from raspireader_pad.service.exchange import POLL_INTERVAL_MS, BaseClient, Exchange, build_verify_request
from raspireader_pad.service.messages import DEFAULT_TIMEOUT_S, Guidance, Status
from raspireader_pad.verdict import ImageFormat, Level, Result


class Client(BaseClient):
    """Requests verdicts from the daemon. It is thread-safe, and remains usable after the daemon restarts.

    with Client() as reader:
        result = reader.verify(timeout=10)
    """

    def verify(
        self,
        timeout: float = DEFAULT_TIMEOUT_S,
        *,
        press: bool = False,
        level: Level | None = None,
        id: str | None = None,
        cancel: threading.Event | None = None,
        on_guidance: Callable[[Guidance], object] | None = None,
        image_format: ImageFormat = "png",
        min_quality: int = 0,
    ) -> Result:
        """Wait up to `timeout` seconds for a finger, and return the verdict.

        `id` identifies the request in events. Setting `cancel` from another thread cancels the request.
        `level` applies only if it is stricter than the daemon's configured level.
        `on_guidance` runs in the calling thread; if it raises, the request is cancelled.
        """
        request = build_verify_request(
            timeout, press, level, id, image_format, min_quality, guidance=on_guidance is not None
        )
        with self._open_socket(zmq.Socket) as socket:
            return _run_exchange(socket, self._exchange_verdict(socket, request, cancel), on_guidance)

    def status(self, timeout: float = 5.0) -> Status:
        """Return the daemon's status, waiting up to `timeout` seconds for the reply."""
        with self._open_socket(zmq.Socket) as socket:
            return _run_exchange(socket, self._exchange_status(socket, timeout))

    def close(self) -> None:
        self._is_closed = True
        self._context.term()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _run_exchange[T](
    socket: Socket, exchange: Exchange[T], on_guidance: Callable[[Guidance], object] | None = None
) -> T:
    with closing(exchange):
        while True:
            match step := next(exchange):
                case int():
                    socket.poll(POLL_INTERVAL_MS, step)
                case Guidance():
                    assert on_guidance
                    on_guidance(step)
                case _:
                    return step
