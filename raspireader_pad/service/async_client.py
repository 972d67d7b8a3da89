"""The daemon's asyncio client."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from inspect import isawaitable
from typing import Self

import zmq
import zmq.asyncio

from raspireader_pad.service.endpoints import Socket
from raspireader_pad.service.exchange import POLL_INTERVAL_MS, BaseClient, Exchange, build_verify_request
from raspireader_pad.service.messages import DEFAULT_TIMEOUT_S, Guidance, Status
from raspireader_pad.verdict import ImageFormat, Level, Result


class AsyncClient(BaseClient):
    """`Client` for asyncio. Tasks may share one, and cancelling a task cancels its request.

    async with AsyncClient() as reader:
        result = await reader.verify(timeout=10)
    """

    _call_count = 0

    async def verify(
        self,
        timeout: float = DEFAULT_TIMEOUT_S,
        *,
        press: bool = False,
        level: Level | None = None,
        id: str | None = None,
        on_guidance: Callable[[Guidance], object] | None = None,
        image_format: ImageFormat = "png",
        min_quality: int = 0,
    ) -> Result:
        """Like `Client.verify`. `on_guidance` may be a coroutine function."""
        request = build_verify_request(
            timeout, press, level, id, image_format, min_quality, guidance=on_guidance is not None
        )
        return await self._run_exchange(lambda socket: self._exchange_verdict(socket, request), on_guidance)

    async def status(self, timeout: float = 5.0) -> Status:
        """Return the daemon's status, waiting up to `timeout` seconds for the reply."""
        return await self._run_exchange(lambda socket: self._exchange_status(socket, timeout))

    async def close(self) -> None:
        """Pending calls raise `ServiceError`."""
        self._is_closed = True
        while self._call_count:  # a socket that the event loop watches must not be terminated
            await asyncio.sleep(POLL_INTERVAL_MS / 1000)
        await asyncio.to_thread(self._context.term)  # it waits until any cancel request is sent

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @contextmanager
    def _count_call(self) -> Iterator[None]:
        self._call_count += 1
        try:
            yield
        finally:
            self._call_count -= 1

    async def _run_exchange[T](
        self,
        create_exchange: Callable[[Socket], Exchange[T]],
        on_guidance: Callable[[Guidance], object] | None = None,
    ) -> T:
        with (
            self._count_call(),
            self._open_socket(zmq.asyncio.Socket) as socket,
            closing(create_exchange(zmq.Socket.shadow(socket))) as exchange,
        ):
            poller = zmq.asyncio.Poller()
            while True:
                match step := next(exchange):
                    case int():
                        poller.register(socket, step)
                        await poller.poll(POLL_INTERVAL_MS)
                    case Guidance():
                        assert on_guidance
                        if isawaitable(outcome := on_guidance(step)):
                            await outcome
                    case _:
                        return step
