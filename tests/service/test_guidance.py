"""Guidance on the request socket, for raw sockets and both Python clients, and `AsyncClient` as a whole."""

import asyncio
import subprocess
import sys
import threading

import pytest
import zmq
from scripted_daemon import FINGERS
from tiny_model import LIVE_FINGERS

from raspireader_pad import AsyncClient, Client
from raspireader_pad.errors import ConfigError, ServiceError
from raspireader_pad.readers.base import VirtualReader

TIMEOUT_S = 60


class GatedReader(VirtualReader):
    """Sends `place`, and waits until the test provides a finger."""

    name = "gated"

    def __init__(self, finger_count=0):
        super().__init__(delay_s=0)
        self.fingers = threading.Semaphore(finger_count)

    def _produce_presentation(self, request):
        while not self.fingers.acquire(blocking=False):
            request.wait_interruptibly(0.01)
        return FINGERS[LIVE_FINGERS[0]]


def summarize_guidance(guidance):
    return guidance.hint, guidance.finger_present, guidance.captured


def open_async_client(endpoint, **options):
    return AsyncClient(endpoint, **{"allow_simulated": True, "connect_timeout": TIMEOUT_S} | options)


def test_guidance_goes_only_to_the_sender_that_asked(start_tiny_daemon, connect_socket):
    reader = GatedReader()
    start_tiny_daemon(reader, reader_id="door-3")
    guided, unguided = connect_socket(), connect_socket()
    guided.send_request(id="guided", guidance=True)
    first = guided.receive_reply()  # arrives before any finger
    assert first.items() >= {"id": "guided", "hint": "place", "reader_id": "door-3"}.items()
    unguided.send_request(id="unguided")
    reader.fingers.release(2)
    assert guided.receive_reply().items() >= {"hint": "lift", "captured": True}.items()
    assert guided.receive_reply()["verdict"] == unguided.receive_reply()["verdict"] == "live"
    assert "ready" in guided.fetch_reply("status")  # so nothing followed the verdict


def test_req_socket_cannot_ask_for_guidance(start_tiny_daemon, connect_socket):
    start_tiny_daemon(GatedReader(1))
    client = connect_socket(zmq.REQ)
    reply = client.fetch_reply(guidance=True)
    assert (reply["reason"], "DEALER" in reply["detail"]) == ("bad_request", True)
    assert client.fetch_reply()["verdict"] == "live"


def test_exception_in_callback_cancels_request(start_tiny_daemon, endpoint):
    reader, guidance = GatedReader(), []
    start_tiny_daemon(reader)
    with Client(endpoint, allow_simulated=True, connect_timeout=TIMEOUT_S) as client:
        with pytest.raises(ZeroDivisionError):
            client.verify(TIMEOUT_S, on_guidance=lambda _: 1 / 0)
        assert client.verify(
            TIMEOUT_S, on_guidance=lambda item: (guidance.append(item), reader.fingers.release())
        )
        assert client.status().verdicts == {"live": 1, "spoof": 0, "retry": 1, "fault": 0}
    assert list(map(summarize_guidance, guidance)) == [("place", False, False), ("lift", True, True)]


def test_async_client_serves_concurrent_tasks(start_tiny_daemon, endpoint):
    start_tiny_daemon(GatedReader(3))
    guidance = []

    async def record_guidance(item):
        await asyncio.sleep(0)
        guidance.append((item.id, item.hint))

    async def run_requests():
        async with open_async_client(endpoint) as client:
            return await asyncio.gather(
                client.verify(TIMEOUT_S, id="a", on_guidance=record_guidance),
                client.verify(
                    TIMEOUT_S, id="b", on_guidance=lambda item: guidance.append((item.id, item.hint))
                ),
                client.verify(TIMEOUT_S, image_format="iso19794-4"),
                client.status(TIMEOUT_S),
            )

    *results, status = asyncio.run(run_requests())
    assert [result.image[:3] for result in results] == [b"\x89PN", b"\x89PN", b"FIR"]
    assert sorted(guidance) == [("a", "lift"), ("a", "place"), ("b", "lift"), ("b", "place")]
    assert status.ready


def test_cancelled_task_does_not_consume_next_finger(start_tiny_daemon, endpoint, caplog):
    reader = GatedReader()
    start_tiny_daemon(reader)

    async def run_requests():
        async with open_async_client(endpoint) as client:
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(None) as timeout:
                    await client.verify(600, on_guidance=lambda _: timeout.reschedule(0))
            result = await client.verify(TIMEOUT_S, on_guidance=lambda _: reader.fingers.release())
            return result, await client.status(TIMEOUT_S)

    result, status = asyncio.run(run_requests())
    assert (result.verdict, status.verdicts["live"], status.verdicts["retry"]) == ("live", 1, 1)
    assert not [record for record in caplog.records if record.name == "asyncio"]


def test_closing_async_client_ends_pending_and_later_calls(start_tiny_daemon, endpoint, caplog):
    start_tiny_daemon(GatedReader())

    async def run_requests():
        client, has_started = open_async_client(endpoint), asyncio.Event()
        task = asyncio.create_task(client.verify(600, on_guidance=lambda _: has_started.set()))
        await has_started.wait()
        await client.close()
        return await asyncio.gather(task, client.status(), return_exceptions=True)

    assert list(map(repr, asyncio.run(run_requests()))) == ["ServiceError('the client is closed')"] * 2
    assert not [record for record in caplog.records if record.name == "asyncio"]


def test_async_client_raises_as_blocking_client_does(start_tiny_daemon, endpoint):
    async def request_verdict(client_options, **options):
        async with open_async_client(endpoint, **client_options) as client:
            await client.verify(**options)

    with pytest.raises(ServiceError, match="cannot connect"):
        asyncio.run(request_verdict({"connect_timeout": 0.05}))
    with pytest.raises(ConfigError, match="image_format"):
        asyncio.run(request_verdict({}, image_format="wsq"))
    start_tiny_daemon()
    with pytest.raises(ServiceError, match="simulated"):
        asyncio.run(request_verdict({"allow_simulated": False}, timeout=TIMEOUT_S))


def test_ask_imports_no_slow_library(start_tiny_daemon, endpoint):
    start_tiny_daemon()
    command = [sys.executable, "-X", "importtime", "-m", "raspireader_pad", "ask", "--endpoint", endpoint]
    process = subprocess.run([*command, "--allow-simulated"], capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "zmq" in modules
    assert not modules & {"asyncio", "numpy", "cv2", "PIL", "typer", "pydantic", "logging"}
