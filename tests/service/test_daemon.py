import hashlib
import json
import threading

import cv2
import numpy as np
import pytest
import zmq

from raspireader_pad import Detector
from raspireader_pad.datasets.finding import find_samples
from raspireader_pad.readers.base import Reader
from raspireader_pad.service import state_machine

NO_FINGER_SETTINGS = {"placement_delay_s": 3600}
STATUS_REQUEST = b'{"v": 1, "op": "status", "id": "s"}'


class BlockingReader(Reader):
    """Blocks each capture until the test releases `capture_permits`. It ignores deadlines."""

    name = "blocking"

    def __init__(self, presentation):
        self.presentation = presentation
        self.capture_started, self.capture_permits = threading.Semaphore(0), threading.Semaphore(0)

    def capture_presentation(self, request):
        self.capture_started.release()
        assert self.capture_permits.acquire(timeout=60)
        if isinstance(self.presentation, Exception):
            raise self.presentation
        return self.presentation


def test_replay_reader_returns_detector_results_in_order(start_daemon, connect_socket, model_dir, dataset):
    start_daemon(reader=f"replay:{dataset}")
    client, detector = connect_socket(zmq.REQ), Detector(model_dir)
    for index, sample in enumerate(find_samples(dataset)[:5]):
        reply, expected = client.fetch_reply(id=f"txn-{index}"), detector.judge(sample.load())
        assert (reply["v"], reply["id"], reply["model"]) == (1, f"txn-{index}", detector.model.digest)
        assert (reply["verdict"], reply["score"]) == (expected.verdict, expected.score)
        assert (reply["scores"], reply["simulated"]) == (expected.scores, True)


def test_live_image_is_sent_only_to_requesting_client(
    start_daemon, connect_socket, connect_subscriber, samples_by_verdict
):
    start_daemon(reader=f"replay:{samples_by_verdict['live'].path}")
    client, subscriber = connect_socket(zmq.REQ), connect_subscriber()
    reply = client.fetch_reply()
    (png,) = client.attachments
    height, width = cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_UNCHANGED).shape
    digest = hashlib.sha256(png).hexdigest()
    expected_info = {"sha256": digest, "ppi": 500, "width": width, "height": height}
    assert reply.pop("image").items() >= expected_info.items()
    event = subscriber.receive_event("verdict")
    assert event.items() >= reply.items()
    assert "image" not in event
    assert not subscriber.attachments


def test_spoof_has_no_image_and_exhausted_replay_is_fault(start_daemon, connect_socket, samples_by_verdict):
    start_daemon(reader=f"replay:{samples_by_verdict['spoof'].path}")
    client = connect_socket(zmq.REQ)
    assert client.fetch_reply("status")["ready"]
    assert (client.fetch_reply()["verdict"], client.attachments) == ("spoof", [])
    for _ in range(2):
        reply = client.fetch_reply()
        assert (reply["verdict"], reply["reason"], reply["score"]) == ("fault", "replay_finished", None)
    assert not client.fetch_reply("status")["ready"]


def test_rejected_requests_consume_no_presentation(start_daemon, connect_socket, samples_by_verdict):
    start_daemon(reader=f"replay:{samples_by_verdict['live'].path}")
    client = connect_socket(zmq.REQ)
    assert client.fetch_reply(timeout_ms=0)["reason"] == "timeout"
    assert client.fetch_reply(mode="swipe")["reason"] == "bad_request"
    assert client.fetch_reply()["verdict"] == "live"


@pytest.mark.parametrize("envelope", [[], [b""], [b"hop-1", b"hop-2", b""]])
def test_reply_preserves_routing_envelope(start_daemon, connect_socket, envelope):
    start_daemon()
    socket = connect_socket().socket
    socket.send_multipart([*envelope, STATUS_REQUEST])
    *returned_envelope, body = socket.recv_multipart()
    assert (returned_envelope, json.loads(body)["id"]) == (envelope, "s")


def test_correlating_req_socket_can_cancel_own_request(start_daemon, connect_socket):
    start_daemon(**NO_FINGER_SETTINGS)
    client = connect_socket(zmq.REQ, req_relaxed=1, req_correlate=1)
    client.send_request()
    assert client.fetch_reply("cancel").items() >= {"v": 1, "id": "a", "found": True}.items()


@pytest.mark.parametrize(
    ("frames", "expected_id"),
    [([b""], None), ([b"\xff"], None), ([b" " * 2_000_000], None), ([STATUS_REQUEST] + [b"x"] * 2000, "s")],
    ids=["empty", "binary", "large", "many parts"],
)
@pytest.mark.parametrize("socket_type", [zmq.REQ, zmq.DEALER], ids=["REQ", "DEALER"])
def test_malformed_message_gets_bad_request_reply(
    start_daemon, connect_socket, socket_type, frames, expected_id
):
    start_daemon()
    client = connect_socket(socket_type)
    client.socket.send_multipart(frames)
    reply = client.receive_reply()
    assert (reply["verdict"], reply["reason"], reply["id"]) == ("fault", "bad_request", expected_id)
    assert reply["simulated"]
    assert client.fetch_reply("status")["ready"]


def test_queued_requests_end_with_timeout_cancelled_or_busy(start_daemon, connect_socket):
    start_daemon(queue_length=1, **NO_FINGER_SETTINGS)
    client = connect_socket()
    assert client.fetch_reply(timeout_ms=20)["reason"] == "timeout"
    client.send_request(id="capturing")
    assert client.fetch_reply(id="queued", timeout_ms=20)["reason"] == "timeout"
    client.send_request(id="queued")
    assert client.fetch_reply("status")["pending"] == 2
    replies = [
        client.fetch_reply(id="overflow"),
        client.fetch_reply("cancel", "queued"),
        client.fetch_reply("cancel", "capturing"),
    ]
    assert [(reply["id"], reply["verdict"], reply["reason"]) for reply in replies] == [
        ("overflow", "retry", "busy"),
        ("queued", "retry", "cancelled"),
        ("capturing", "retry", "cancelled"),
    ]
    assert client.fetch_reply("status")["pending"] == 0


def test_only_req_socket_request_can_be_cancelled_by_another_client(start_daemon, connect_socket):
    start_daemon(**NO_FINGER_SETTINGS)
    dealer_client = connect_socket()
    req_client, second_req_client, cancelling_client = (connect_socket(zmq.REQ) for _ in range(3))
    dealer_client.send_request(id="from-dealer")
    req_client.send_request(id="from-req")
    cancelling_client.wait_for_status(pending=2)
    assert not cancelling_client.fetch_reply("cancel", "from-dealer")["found"]
    assert cancelling_client.fetch_reply("cancel", "from-req")["found"]
    assert req_client.receive_reply()["reason"] == "cancelled"
    req_client.send_request(id="duplicate")
    second_req_client.send_request(id="duplicate")
    cancelling_client.wait_for_status(pending=3)
    assert not cancelling_client.fetch_reply("cancel", "duplicate")["found"]


def test_reader_exception_is_fault_and_its_message_is_not_leaked(
    start_with_reader, connect_socket, samples_by_verdict, caplog
):
    reader = BlockingReader(ValueError("pixels: 1 2 3"))
    reader.capture_permits.release(2)
    start_with_reader(reader)
    client = connect_socket()
    reply = client.fetch_reply()
    assert (reply["verdict"], reply["reason"]) == ("fault", "internal_error")
    assert "ValueError" in caplog.text
    assert "pixels" not in caplog.text + json.dumps(reply)
    reader.presentation = samples_by_verdict["live"].load()
    assert client.fetch_reply()["verdict"] == "live"


def test_hung_reader_is_fault_and_its_late_capture_is_discarded(
    start_with_reader, connect_socket, samples_by_verdict, monkeypatch
):
    monkeypatch.setattr(state_machine, "SCORING_GRACE_S", 0)
    reader = BlockingReader(samples_by_verdict["live"].load())
    start_with_reader(reader)
    client = connect_socket()
    client.send_request(id="hung")
    assert reader.capture_started.acquire(timeout=60)
    assert client.fetch_reply("cancel", "hung")["reason"] == "internal_error"
    assert client.fetch_reply(id="during-hang")["reason"] == "internal_error"
    assert not client.fetch_reply("status")["ready"]
    reader.capture_permits.release()
    while not client.fetch_reply("status")["ready"]:
        pass
    assert client.fetch_reply("status")["verdicts"] == {"live": 0, "spoof": 0, "retry": 0, "fault": 2}


def test_concurrent_clients_receive_their_own_replies(start_daemon, connect_socket):
    start_daemon()
    clients = [connect_socket() for _ in range(4)]
    requests = [
        (client, f"{client_index}-{round_index}")
        for round_index in range(2)
        for client_index, client in enumerate(clients)
    ]
    for client, id in requests:
        client.send_request(id=id)
    replies = [client.receive_reply() for client, _ in requests]
    assert [reply["id"] for reply in replies] == [id for _, id in requests]
    assert len({reply["score"] for reply in replies}) == len(requests)


def test_event_sequence_numbers_have_no_gaps(start_daemon, connect_socket, connect_subscriber):
    start_daemon()
    subscriber, client = connect_subscriber(), connect_socket()
    client.fetch_reply(id="first")
    client.fetch_reply("open", id="second")
    events = [subscriber.receive_event()]
    while events[-1]["id"] != "second":
        events.append(subscriber.receive_event())
    assert [event["seq"] - events[0]["seq"] for event in events] == list(range(len(events)))
    assert {event["boot_id"] for event in events} == {client.fetch_reply("status")["boot_id"]}
    verdict_events = [(event["id"], event["topic_seq"]) for event in events if "verdict" in event]
    assert verdict_events == [("first", 1), ("second", 2)]
    hint_events = [(event["id"], event["hint"]) for event in events if "hint" in event]
    assert hint_events == [("first", "place"), ("first", "lift")]


@pytest.mark.parametrize("publish_images", [False, True])
def test_continuous_mode_publishes_each_placement(
    start_with_reader, connect_subscriber, samples_by_verdict, publish_images
):
    reader = BlockingReader(samples_by_verdict["live"].load())
    start_with_reader(reader, mode="continuous", publish_images=publish_images)
    subscriber = connect_subscriber()
    reader.capture_permits.release(10**6)
    event = subscriber.receive_event("verdict")
    assert (event["id"], event["verdict"], event["topic_seq"]) == (None, "live", 1)
    assert event["captured_at"].endswith("Z")
    assert len(subscriber.attachments) == ("image" in event) == publish_images


def test_request_in_continuous_mode_gets_separate_placement(
    start_with_reader, connect_socket, connect_subscriber, samples_by_verdict
):
    reader = BlockingReader(samples_by_verdict["live"].load())
    start_with_reader(reader, mode="continuous", publish_images=True)
    subscriber, client = connect_subscriber(), connect_socket()
    client.send_request(id="explicit")
    client.wait_for_status(pending=1)
    reader.capture_permits.release(10**6)
    assert (subscriber.receive_event("verdict")["id"], len(subscriber.attachments)) == (None, 1)
    assert (subscriber.receive_event("verdict")["id"], len(subscriber.attachments)) == ("explicit", 0)
    assert (client.receive_reply()["verdict"], len(client.attachments)) == ("live", 1)


def test_continuous_mode_stops_capturing_when_replay_ends(
    start_daemon, connect_socket, connect_subscriber, samples_by_verdict
):
    start_daemon(reader=f"replay:{samples_by_verdict['live'].path}", mode="continuous", placement_delay_s=0)
    subscriber = connect_subscriber()
    while subscriber.receive_event("health")["ready"]:
        pass
    subscriber.receive_event("health")
    status = connect_socket().fetch_reply("status")
    assert status["verdicts"] == {"live": 1, "spoof": 0, "retry": 0, "fault": 1}
