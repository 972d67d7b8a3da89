import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq

from raspireader_pad import Client
from raspireader_pad.errors import ConfigError, ServiceError
from raspireader_pad.service import exchange

IMAGE = b"stub PNG data"
LIVE_REPLY = {
    "id": "request-1",
    "verdict": "live",
    "reason": "ok",
    "score": 0.1,
    "threshold": 0.5,
    "scores": {},
    "model": "m",
    "simulated": False,
    "image": {"sha256": hashlib.sha256(IMAGE).hexdigest(), "ppi": 500, "width": 1, "height": 1},
}


@pytest.fixture
def client(endpoint):
    with Client(endpoint, allow_simulated=True, connect_timeout=60) as client:
        yield client


@pytest.fixture
def executor():
    with ThreadPoolExecutor(1) as executor:
        yield executor


@pytest.fixture
def router(zmq_context, endpoint):
    """A socket that replaces the daemon: the test sends each reply."""
    with zmq_context.socket(zmq.ROUTER) as router:
        router.bind(endpoint)
        yield router


def send_reply(router, routing_id, fields, *attachments):
    router.send_multipart([routing_id, zmq.utils.jsonapi.dumps(fields), *attachments])


def test_live_result_includes_png(start_daemon, client, samples_by_verdict):
    start_daemon(reader=f"replay:{samples_by_verdict['live'].path}")
    result = client.verify(60)
    assert (result.verdict, result.simulated) == ("live", True)
    assert result.image.startswith(b"\x89PNG")
    assert client.verify(60).image is None


@pytest.mark.parametrize("press", [False, True])
def test_simulated_verdicts_raise_by_default(start_daemon, endpoint, press):
    start_daemon()
    with Client(endpoint, connect_timeout=60) as client, pytest.raises(ServiceError, match="simulated"):
        client.verify(60, press=press)


def test_client_reconnects_after_restart_and_failed_request_is_not_delivered(run_daemon, client, endpoint):
    with run_daemon():
        first_boot_id = client.status(60).boot_id
    with Client(endpoint, connect_timeout=0.05) as short_timeout_client:
        with pytest.raises(ServiceError, match="cannot connect to the daemon"):
            short_timeout_client.verify()
        with run_daemon():
            assert client.verify(60).score is not None
            status = client.status(60)
    assert status.boot_id != first_boot_id
    assert (sum(status.verdicts.values()), status.pending) == (1, 0)


def test_verify_can_be_cancelled_or_time_out(start_daemon, client):
    start_daemon(placement_delay_s=3600)
    cancel_event = threading.Event()
    cancel_event.set()
    assert client.verify(60, cancel=cancel_event).reason == "cancelled"
    assert client.verify(0.01).reason == "timeout"


def test_late_reply_is_not_used_for_next_request(client, router, executor, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ServiceError, match="timed out"):
        patch.setattr(exchange, "SCORING_GRACE_S", -0.5)
        client.verify(0, id="request-1")
    expired_routing_id, _ = router.recv_multipart()
    assert b'"cancel"' in router.recv_multipart()[1]
    future = executor.submit(client.verify, 60, id="request-1")
    current_routing_id, _ = router.recv_multipart()
    send_reply(router, expired_routing_id, LIVE_REPLY, IMAGE)
    send_reply(
        router, current_routing_id, LIVE_REPLY | {"verdict": "spoof", "reason": "attack_detected"}, IMAGE
    )
    assert (future.result().verdict, future.result().image) == ("spoof", None)


def test_daemon_disconnect_raises(client, router, executor):
    future = executor.submit(client.verify, 60)
    router.recv_multipart()
    router.close(0)
    with pytest.raises(ServiceError, match="closed the connection"):
        future.result()


@pytest.mark.parametrize(
    ("overrides", "attachments", "expected_error"),
    [
        ({}, [b"another image"], "checksum"),
        ({}, [], "without its image"),
        ({"id": "request-2"}, [IMAGE], "reply has id"),
        ({"verdict": "spoof"}, [IMAGE], "for the reason"),
        ({"simulated": None}, [IMAGE], "cannot be decoded"),
    ],
)
def test_inconsistent_live_reply_raises(client, router, executor, overrides, attachments, expected_error):
    future = executor.submit(client.verify, 60, id="request-1")
    send_reply(router, router.recv_multipart()[0], LIVE_REPLY | overrides, *attachments)
    with pytest.raises(ServiceError, match=expected_error):
        future.result()


@pytest.mark.parametrize("options", [{"image_format": "jpeg2000"}, {"min_quality": 1}, {"level": "strict"}])
def test_option_ignored_by_older_daemon_raises(client, router, executor, options):
    future = executor.submit(client.verify, 60, id="request-1", **options)
    send_reply(router, router.recv_multipart()[0], LIVE_REPLY, IMAGE)
    with pytest.raises(ServiceError, match="upgrade it"):
        future.result()


@pytest.mark.parametrize(
    "options",
    [
        {"timeout": -1},
        {"timeout": None},
        {"timeout": "10"},
        {"timeout": float("nan")},
        {"id": ""},
        {"id": 17},
        {"image_format": "wsq"},
        {"min_quality": 101},
        {"min_quality": "50"},
    ],
)
def test_invalid_arguments_raise(client, options):
    with pytest.raises(ConfigError):
        client.verify(**options)
