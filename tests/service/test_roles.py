"""Client roles over TCP, revocation by a reload, and the commands that monitor readers."""

import json
import shutil

import pytest
import tomli_w
import zmq
from scripted_daemon import NO_FINGER, ScriptedReader, encode_scenario_timeout
from support.reader import wait_until

from raspireader_pad.config import ClientKey, Config, load_config
from raspireader_pad.errors import ConfigError, ServiceError
from raspireader_pad.service.audit import read_audit_records
from raspireader_pad.service.authentication import (
    create_key_files,
    load_client_roles,
    load_key_pair,
    load_public_key,
)
from raspireader_pad.service.control import ControlCommand, send_command
from raspireader_pad.service.local_status import fetch_local_status


@pytest.fixture
def keys(tmp_path):
    return {name: str(create_key_files(tmp_path / name)[0]) for name in ("reader", "door", "gate", "monitor")}


@pytest.fixture
def settings(keys, find_free_port, state_dir, tiny_models):
    return {
        "reader": "simulated",
        "model": str(tiny_models[0]),
        "state_dir": str(state_dir),
        "health_interval_s": 0.05,
        "endpoint": f"tcp://127.0.0.1:{find_free_port()}",
        "events": f"tcp://127.0.0.1:{find_free_port()}",
        "server_key": f"{keys['reader']}_secret",
        "client_keys": [keys["door"], keys["gate"], {"key": keys["monitor"], "role": "monitor"}],
    }


@pytest.fixture
def start_tcp_daemon(start_with_reader, settings, tmp_path):
    """A function that starts a daemon, which reads `settings` again on each reload."""

    def read_config(_=None):
        (tmp_path / "config.toml").write_text(tomli_w.dumps(settings))
        return load_config(tmp_path / "config.toml")

    def start_tcp_daemon():
        config = read_config()
        return start_with_reader(
            ScriptedReader(),
            update_config=read_config,
            **{key: getattr(config, key) for key in settings.keys() - {"reader"}},
        )

    return start_tcp_daemon


@pytest.fixture
def connect_as(connect_socket, keys, settings):
    """A function that connects with a named key. `disconnections` is the socket's monitor."""

    def connect_as(name, socket_type=zmq.DEALER):
        public_key, secret_key = load_key_pair(f"{keys[name]}_secret")
        is_subscriber = socket_type == zmq.SUB
        client = connect_socket(
            socket_type,
            settings["events" if is_subscriber else "endpoint"],
            curve_publickey=public_key,
            curve_secretkey=secret_key,
            curve_serverkey=load_public_key(keys["reader"]),
            **({"subscribe": b""} if is_subscriber else {}),
        )
        client.disconnections = client.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        return client

    return connect_as


def test_monitor_gets_status_and_events_but_cannot_verify_or_cancel(
    start_tcp_daemon, connect_as, state_dir, keys
):
    start_tcp_daemon()
    monitor, subscriber, kiosk = (
        connect_as("monitor"),
        connect_as("monitor", zmq.SUB),
        connect_as("door", zmq.REQ),
    )
    subscriber.receive_event("health")
    assert (kiosk.fetch_reply()["verdict"], len(kiosk.attachments)) == ("live", 1)
    assert (subscriber.receive_event("verdict")["verdict"], subscriber.attachments) == ("live", [])
    kiosk.send_request(id="waiting", timeout_ms=1000 * encode_scenario_timeout(NO_FINGER))
    monitor.wait_for_status(pending=1)
    for op in "verify", "cancel":
        reply = monitor.fetch_reply(op, "waiting")
        assert (reply["reason"], monitor.attachments) == ("bad_request", [])
        assert "role monitor" in reply["detail"]
    assert monitor.fetch_reply("status")["pending"] == 1
    assert load_public_key(keys["monitor"]).decode() in list(read_audit_records(state_dir))[-1].client


def test_monitor_cannot_subscribe_to_published_images(start_tcp_daemon, settings, connect_as):
    settings |= {"mode": "continuous", "publish_images": True}
    start_tcp_daemon()
    monitor_subscriber, kiosk_subscriber = connect_as("monitor", zmq.SUB), connect_as("door", zmq.SUB)
    wait_until(lambda: kiosk_subscriber.receive_event("verdict") and kiosk_subscriber.attachments)
    assert connect_as("monitor").fetch_reply("status")["mode"] == "continuous"
    assert not monitor_subscriber.socket.poll(200)


@pytest.mark.parametrize("is_demoted", [False, True])
def test_reload_closes_only_the_connections_of_a_revoked_key(
    start_tcp_daemon, settings, connect_as, keys, state_dir, is_demoted
):
    start_tcp_daemon()
    silent, revoked, kept = connect_as("door"), connect_as("door"), connect_as("gate")
    revoked_subscriber, kept_subscriber = connect_as("door", zmq.SUB), connect_as("gate", zmq.SUB)
    for subscriber in revoked_subscriber, kept_subscriber:
        subscriber.receive_event("health")
    revoked.send_request(id="revoked", timeout_ms=1000 * encode_scenario_timeout(NO_FINGER))
    kept.wait_for_status(pending=1)
    settings["client_keys"] = [keys["gate"], *[{"key": keys["door"], "role": "monitor"}] * is_demoted]
    send_command(state_dir, ControlCommand("reload"))
    for client in silent, revoked, revoked_subscriber:
        assert client.disconnections.poll(60_000)
    assert kept_subscriber.receive_event("verdict")["reason"] == "cancelled"
    newcomer = connect_as("door")
    newcomer.send_request()
    assert kept.fetch_reply()["verdict"] == "live"
    if is_demoted:
        assert newcomer.receive_reply()["reason"] == "bad_request"
    else:
        assert not newcomer.socket.poll(200)
        while revoked_subscriber.socket.poll(0):
            assert "verdict" not in revoked_subscriber.receive_event()
    assert not any(
        source.poll(0) for source in (revoked.socket, kept.disconnections, kept_subscriber.disconnections)
    )


def test_reload_adds_a_key_and_an_invalid_list_changes_nothing(
    start_tcp_daemon, settings, connect_as, keys, state_dir
):
    settings["client_keys"] = [keys["door"]]
    start_tcp_daemon()
    settings["client_keys"] = [keys["gate"], "missing.key"]
    with pytest.raises(ServiceError, match=r"missing\.key"):
        send_command(state_dir, ControlCommand("reload"))
    assert connect_as("door").fetch_reply()["verdict"] == "live"
    settings["client_keys"] = [keys["gate"]]
    send_command(state_dir, ControlCommand("reload"))
    assert connect_as("gate").fetch_reply()["verdict"] == "live"


def test_key_with_two_roles_is_refused(keys):
    literal_key = load_public_key(keys["door"]).decode()
    with pytest.raises(ConfigError, match="both kiosk and monitor"):
        load_client_roles(Config(client_keys=(keys["door"], ClientKey(key=literal_key, role="monitor"))))


def test_local_status_connects_to_a_wildcard_or_interface_through_loopback(start_tcp_daemon, settings):
    boot_id = start_tcp_daemon().get_status().boot_id
    for host in "*", "0.0.0.0", "lo", "localhost":
        config = Config(
            endpoint=settings["endpoint"].replace("127.0.0.1", host), server_key=settings["server_key"]
        )
        assert fetch_local_status(config).boot_id == boot_id


def test_status_prints_one_row_for_each_endpoint(
    start_tcp_daemon, start_tiny_daemon, settings, keys, endpoint, tmp_path, cli
):
    settings["reader_id"] = "north"
    start_tcp_daemon()
    start_tiny_daemon(reader_id="south", state_dir=str(tmp_path / "south"), model=None, wait_for_model=True)
    shutil.copy(keys["reader"], tmp_path / "127.0.0.1.key")
    options = "--key", f"{keys['monitor']}_secret", "--server-key", tmp_path
    stdout = cli("status", settings["endpoint"], endpoint, f"{endpoint}-absent", *options, status=1).stdout
    header, north, south, absent, summary = stdout.splitlines()
    state_index = header.index("State")
    assert [row[state_index:].split("  ")[0] for row in (north, south, absent)] == [
        "ready",
        "not ready",
        "unreachable",
    ]
    assert (north.split()[1], south.split()[1], summary) == ("north", "south", "1 of 3 ready")
    assert "no model is installed" in south
    stdout = cli("status", *["--endpoint", settings["endpoint"]] * 2, *options, "--json").stdout
    assert [json.loads(line)["reader_id"] for line in stdout.splitlines()] == ["north"] * 2
    assert "reader north" in cli("status", "--config", tmp_path / "config.toml").stdout
    assert "expected 1 or 3 keys" in cli("status", "a", "b", "c", *options, *options, status=2).stderr
