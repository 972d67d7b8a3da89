"""Reconnecting clients, and the limits on connections."""

import resource
import socket
import threading
from contextlib import closing

import pytest
import zmq
from scripted_daemon import NO_FINGER, ScriptedReader, encode_scenario_timeout
from support.daemon import fetch_metrics
from support.reader import wait_until

from raspireader_pad.service import connections, metrics_server
from raspireader_pad.service.transport import RequestSocket


def open_stream(exit_stack, endpoint):
    stream = exit_stack.enter_context(socket.socket(socket.AF_UNIX))
    stream.connect(endpoint.removeprefix("ipc://"))
    stream.settimeout(60)
    return stream


def wait_for_close(stream):
    while stream.recv(4096):
        pass


def test_reply_is_not_sent_to_new_connection_with_same_routing_id(start_tiny_daemon, connect_socket):
    is_scoring, scoring_may_finish = threading.Event(), threading.Event()

    class SlowReader(ScriptedReader):
        def capture_presentation(self, request):
            presentation = super().capture_presentation(request)
            is_scoring.set()
            assert scoring_may_finish.wait(60)
            return presentation

    daemon = start_tiny_daemon(SlowReader())
    abandoned_client = connect_socket(zmq.REQ, routing_id=b"kiosk")
    abandoned_client.send_request(id="abandoned")
    assert is_scoring.wait(60)
    abandoned_client.socket.close(0)
    wait_until(lambda: daemon._state.capture.is_cancelled)
    connect_socket().fetch_reply("status")  # libzmq has now released the routing id
    client = connect_socket(zmq.REQ, routing_id=b"kiosk")
    client.send_request(id="current")
    connect_socket().wait_for_status(pending=2)
    scoring_may_finish.set()
    assert client.receive_reply()["id"] == "current"


def test_unread_request_is_not_attributed_to_connection_that_reuses_descriptor(
    zmq_context, endpoint, exit_stack
):
    request_socket = exit_stack.enter_context(closing(RequestSocket(zmq_context.socket(zmq.ROUTER))))
    request_socket.socket.bind(endpoint)
    monitor = request_socket._connections
    with zmq.Context() as context, context.socket(zmq.DEALER) as client:
        client.routing_id = b"kiosk"
        client.connect(endpoint)
        client.send(b"abandoned")
        assert request_socket.socket.poll(60_000)
    wait_until(lambda: monitor.process_events() or not monitor._connections_by_fd)
    for _ in range(16):  # these occupy every descriptor that was just released
        open_stream(exit_stack, endpoint).recv(1)
    assert request_socket.receive_request()[0].is_disconnected


def test_excess_connections_are_closed_but_not_those_in_use(
    start_tiny_daemon, connect_socket, connect_subscriber, endpoint, events_endpoint, exit_stack, monkeypatch
):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 4)
    start_tiny_daemon()
    subscriber, waiting_client = connect_subscriber(), connect_socket()
    waiting_client.send_request(id="waiting", timeout_ms=1000 * encode_scenario_timeout(NO_FINGER))
    waiting_client.wait_for_status(pending=1)
    request_streams = [open_stream(exit_stack, endpoint) for _ in range(10)]
    event_streams = [open_stream(exit_stack, events_endpoint) for _ in range(10)]
    for stream in request_streams[:7] + event_streams[3:]:
        wait_for_close(stream)
    assert connect_socket().fetch_reply("status")["pending"] == 1
    assert waiting_client.fetch_reply("cancel", "waiting")["reason"] == "cancelled"
    assert subscriber.receive_event("verdict")["id"] == "waiting"


def test_daemon_serves_with_more_connections_than_default_descriptor_limit(
    spawn_cli, connect_socket, tiny_models, endpoint, events_endpoint, exit_stack
):
    connections.raise_descriptor_limit()
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    options = ["--model", tiny_models[0], "--endpoint", endpoint, "--events", events_endpoint]
    process = spawn_cli(
        *("serve", "--reader", "simulated", *options),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard_limit)),
    )
    connect_socket().fetch_reply("status")
    for _ in range(connections.MAX_CONNECTIONS + 100):
        open_stream(exit_stack, endpoint)
    assert connect_socket().fetch_reply("status")["ready"]
    assert process.poll() is None


@pytest.mark.parametrize(
    ("idle_timeout_s", "stream_count"), [(600, 3 * metrics_server.MAX_CONNECTIONS), (0.5, 1)]
)
def test_idle_metrics_connections_are_closed(
    start_tiny_daemon, find_free_port, exit_stack, monkeypatch, idle_timeout_s, stream_count
):
    monkeypatch.setattr(metrics_server, "IDLE_TIMEOUT_S", idle_timeout_s)
    port = find_free_port()
    start_tiny_daemon(metrics=f"127.0.0.1:{port}")
    streams = [
        exit_stack.enter_context(socket.create_connection(("127.0.0.1", port), 60))
        for _ in range(stream_count)
    ]
    assert all(
        stream.recv(1) == b"" for stream in streams[: max(1, stream_count - metrics_server.MAX_CONNECTIONS)]
    )
    if stream_count > 1:
        assert fetch_metrics(f"127.0.0.1:{port}")["ready",] == 1
