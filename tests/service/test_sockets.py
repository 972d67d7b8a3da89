import json
import time
from contextlib import closing

import jsonschema
import pytest
import zmq
from scripted_daemon import NO_FINGER, ScriptedReader, encode_scenario_timeout
from tiny_model import LIVE_FINGERS, SPOOF_FINGERS
from zmq.utils.monitor import recv_monitor_message

from raspireader_pad import Client
from raspireader_pad.config import Config, LockoutSettings
from raspireader_pad.errors import ConfigError, ServiceError
from raspireader_pad.service import resources
from raspireader_pad.service.audit import read_audit_records
from raspireader_pad.service.authentication import (
    CurveAuthenticator,
    build_client_options,
    create_key_files,
    load_public_key,
)
from raspireader_pad.service.endpoints import Endpoint
from raspireader_pad.service.transport import RequestSocket, subscribe_to_events


class ScriptedCameraReader(ScriptedReader):
    is_camera = True


@pytest.fixture
def key_files(tmp_path):
    return {name: create_key_files(tmp_path / name) for name in ("reader", "client", "unlisted")}


def test_tcp_accepts_only_listed_client_keys(
    start_tiny_daemon, connect_socket, key_files, find_free_port, state_dir
):
    request_address, event_address = (f"tcp://127.0.0.1:{find_free_port()}" for _ in range(2))
    with pytest.raises(ConfigError, match="client_keys"):
        start_tiny_daemon(endpoint=request_address, server_key=str(key_files["reader"][1]))
    allowed_keys = (load_public_key(key_files["client"][0]).decode(),)
    daemon = start_tiny_daemon(
        endpoint=request_address,
        events=event_address,
        server_key=str(key_files["reader"][1]),
        client_keys=allowed_keys,
    )
    keyless_client = connect_socket(address=request_address)
    keyless_subscriber = connect_socket(zmq.SUB, event_address, subscribe=b"")
    keyless_client.send_request()
    for key, server_key in ("unlisted", "reader"), ("client", "unlisted"):
        with (
            Client(
                request_address,
                key=key_files[key][1],
                server_key=key_files[server_key][0],
                connect_timeout=0.3,
            ) as rejected_client,
            pytest.raises(ServiceError),
        ):
            rejected_client.verify(1)
    credentials = {"key": key_files["client"][1], "server_key": key_files["reader"][0]}
    with Client(request_address, allow_simulated=True, connect_timeout=60, **credentials) as client:
        assert client.verify(60).image
    with closing(subscribe_to_events(event_address, **credentials)) as stream:
        assert next(stream)[1]["boot_id"] == daemon.get_status().boot_id
    [record] = read_audit_records(state_dir)
    assert record.client == f"key={allowed_keys[0]} address=127.0.0.1"
    assert sum(daemon.get_status().verdicts.values()) == 1
    assert not keyless_client.socket.poll(0)
    assert not keyless_subscriber.socket.poll(0)


def test_curve_socket_rejects_client_if_authenticator_is_not_running(zmq_context, key_files):
    config = Config(server_key=str(key_files["reader"][1]), client_keys=(str(key_files["client"][0]),))
    with zmq_context.socket(zmq.ROUTER) as server, zmq_context.socket(zmq.DEALER) as client:
        client.linger = 0
        CurveAuthenticator(config).configure_socket(server)
        endpoint = Endpoint.parse(f"tcp://127.0.0.1:{server.bind_to_random_port('tcp://127.0.0.1')}")
        with server.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED) as monitor:
            options = build_client_options(endpoint, key_files["unlisted"][1], key_files["reader"][0])
            endpoint.connect_socket(client, options)
            assert recv_monitor_message(monitor)["event"] == zmq.EVENT_DISCONNECTED
            server.disable_monitor()


def test_key_files_are_private_and_never_overwritten(cli, tmp_path):
    key_info = json.loads(cli("keys", tmp_path / "door.1", "--json").stdout)
    assert load_public_key(key_info["public_key"]) == load_public_key(key_info["secret_file"])
    assert (tmp_path / "door.1.key_secret").stat().st_mode & 0o777 == 0o600
    with pytest.raises(ConfigError, match="already exists"):
        create_key_files(tmp_path / "door.1")
    for invalid_key, expected_error in (
        (None, "needs"),
        (key_info["public_file"], "no secret"),
        (__file__, "not a key"),
    ):
        with pytest.raises(ConfigError, match=expected_error):
            Client("tcp://127.0.0.1:1", key=invalid_key, server_key=key_info["public_key"])


def test_client_disconnect_cancels_its_request(start_tiny_daemon, connect_socket, connect_subscriber):
    start_tiny_daemon()
    subscriber = connect_subscriber()
    closing_clients, client = [connect_socket(), connect_socket(zmq.REQ)], connect_socket()
    for closing_client in closing_clients:
        closing_client.send_request(id="abandoned", timeout_ms=1000 * encode_scenario_timeout(NO_FINGER))
    client.wait_for_status(pending=2)
    for closing_client in closing_clients:
        closing_client.socket.close(0)
    assert client.fetch_reply()["verdict"] == "live"
    reasons = [subscriber.receive_event("verdict")["reason"] for _ in range(3)]
    assert reasons == ["cancelled", "cancelled", "ok"]


def test_disconnect_is_attributed_correctly_when_descriptor_is_reused(zmq_context, endpoint):
    with closing(RequestSocket(zmq_context.socket(zmq.ROUTER))) as request_socket:
        request_socket.socket.bind(endpoint)
        with zmq.Context() as separate_context, separate_context.socket(zmq.DEALER) as closing_client:
            closing_client.connect(endpoint)
            closing_client.send(b"disconnected")
        time.sleep(0.1)  # makes file descriptor reuse likely; the result must not depend on it
        with zmq_context.socket(zmq.DEALER) as remaining_client:
            remaining_client.connect(endpoint)
            remaining_client.send(b"connected")
            time.sleep(0.1)
            messages = [request_socket.receive_request() for _ in range(2)]
            senders = {frames[0]: sender for sender, frames in messages}
            while not senders[b"disconnected"].is_disconnected:
                assert request_socket.monitor_socket.poll(60_000)
                request_socket.limit_connections()
            assert not senders[b"connected"].is_disconnected


def test_repeated_spoofs_trigger_lockout_and_health_event(
    start_tiny_daemon, connect_socket, connect_subscriber
):
    start_tiny_daemon(
        ScriptedCameraReader(),
        lockout=LockoutSettings(after_spoofs=2, first_delay_s=300),
        health_interval_s=0.2,
    )
    subscriber, client = connect_subscriber(), connect_socket()
    reasons = [
        client.run_scenario(finger)["reason"]
        for finger in (SPOOF_FINGERS[0], LIVE_FINGERS[0], SPOOF_FINGERS[1], LIVE_FINGERS[0])
    ]
    assert reasons == ["attack_detected", "ok", "attack_detected", "locked_out"]
    while not (event := subscriber.receive_event("health"))["locked_out_s"]:
        pass
    assert event["verdicts"]["retry"] == 0  # published at lockout, before the next periodic event


def test_spoof_count_and_lockout_survive_restart(run_daemon, connect_socket, tiny_models, monkeypatch):
    monkeypatch.setattr(resources, "create_reader", lambda *_: ScriptedCameraReader())
    lockout = LockoutSettings(after_spoofs=2, first_delay_s=300)
    for expected_reason in "attack_detected", "attack_detected", "locked_out":
        with run_daemon(model=str(tiny_models[0]), lockout=lockout):
            client = connect_socket()
            reply, status = client.run_scenario(SPOOF_FINGERS[0]), client.fetch_reply("status")
        assert reply["reason"] == expected_reason
        assert (reply["retry_after_s"] is None) == (expected_reason != "locked_out")
    assert (status["ready"], status["cause"]) == (False, "lockout")
    assert 0 < status["locked_out_s"] <= reply["retry_after_s"] <= 300


@pytest.mark.parametrize(("reader_class", "delay_s"), [(ScriptedCameraReader, 0.1), (ScriptedReader, 300)])
def test_lockout_expires_and_applies_only_to_camera_readers(
    start_tiny_daemon, connect_socket, reader_class, delay_s
):
    start_tiny_daemon(reader_class(), lockout=LockoutSettings(after_spoofs=1, first_delay_s=delay_s))
    client = connect_socket()
    client.run_scenario(SPOOF_FINGERS[0])
    client.wait_for_status(locked_out_s=0)
    assert client.run_scenario(LIVE_FINGERS[0])["verdict"] == "live"


def test_daemon_messages_match_schema(start_daemon, connect_socket, connect_subscriber, cli):
    schema = json.loads(cli("schema").stdout)
    jsonschema.Draft202012Validator.check_schema(schema)

    def matches_schema(message_type, message):
        subschema = schema | {"anyOf": [{"$ref": f"#/$defs/{message_type}"}]}
        return jsonschema.Draft202012Validator(subschema).is_valid(message)

    start_daemon()
    subscriber, client = connect_subscriber(), connect_socket()
    for op in "verify", "verify", "cancel", "status", "invalid":
        assert matches_schema("reply", client.fetch_reply(op))
    for topic in "guidance", "verdict", "health":
        assert matches_schema("event", subscriber.receive_event(topic))
    assert matches_schema("request", {"v": 1, "op": "verify", "id": "a", "mode": "press", "extra": 1})
    assert not matches_schema("request", {"v": 1, "op": "verify", "id": "a", "mode": "swipe"})
    assert not matches_schema("request", {"v": 1, "id": "a"})
    assert not matches_schema("reply", client.fetch_reply() | {"verdict": "maybe"})
