import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from msgspec.structs import replace
from scripted_daemon import NO_FINGER, ScriptedReader, encode_scenario_timeout
from support.daemon import fetch_metrics

from raspireader_pad import Detector
from raspireader_pad.config import Config, read_toml
from raspireader_pad.errors import ServiceError
from raspireader_pad.scoring.model import Model
from raspireader_pad.service import state_machine
from raspireader_pad.service.camera_lock import lease_cameras
from raspireader_pad.service.control import ControlCommand, send_command
from raspireader_pad.service.lifecycle import RELOADABLE_KEYS
from raspireader_pad.setup.reader_checks import ReaderChecks

EXAMPLE_CONFIG_TEXT = (Path(__file__).parents[2] / "deploy/config.toml").read_text()


class InstrumentedReader(ScriptedReader):
    """Records whether it is open. Setting `frozen_heartbeat_time` simulates a hang."""

    is_open, frozen_heartbeat_time = False, None

    @property
    def heartbeat_time(self):
        return self.frozen_heartbeat_time or time.monotonic()

    def __enter__(self):
        self.is_open = True
        return self

    def __exit__(self, *_):
        self.is_open = False


@pytest.fixture
def notify_socket(socket_directory, monkeypatch):
    """The socket on which systemd would listen."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(str(socket_directory / "notify"))
        listener.settimeout(60)
        monkeypatch.setenv("NOTIFY_SOCKET", str(socket_directory / "notify"))
        monkeypatch.setenv("WATCHDOG_USEC", "400000")
        yield listener


def receive_notifications(notify_socket, prefix):
    """Return all notifications up to and including the first that starts with `prefix`."""
    notifications = []
    while not (notifications and notifications[-1].startswith(prefix)):
        notifications.append(notify_socket.recv(4096).decode())
    return notifications


def test_watchdog_is_notified_during_capture_but_not_while_reader_hangs(
    start_tiny_daemon, notify_socket, connect_socket
):
    reader = InstrumentedReader()
    start_tiny_daemon(reader)
    notifications = receive_notifications(notify_socket, "READY=1")
    assert any(message.startswith("STATUS=ready; scripted reader") for message in notifications)
    client = connect_socket()
    client.send_request(timeout_ms=1000 * encode_scenario_timeout(NO_FINGER))
    for _ in range(3):
        receive_notifications(notify_socket, "WATCHDOG=1")
    reader.frozen_heartbeat_time = time.monotonic() - state_machine.HEARTBEAT_TIMEOUT_S - 1
    receive_notifications(notify_socket, "STATUS=not ready: reader unresponsive")
    assert client.receive_reply()["reason"] == "camera_lost"
    notify_socket.settimeout(0.4)
    with pytest.raises(TimeoutError):
        receive_notifications(notify_socket, "WATCHDOG=1")
    notify_socket.close()


def test_hung_scoring_in_continuous_mode_stops_watchdog(
    start_tiny_daemon, notify_socket, find_free_port, exit_stack, monkeypatch
):
    scoring_may_finish, address = threading.Event(), f"127.0.0.1:{find_free_port()}"
    monkeypatch.setattr(state_machine, "SCORING_TIMEOUT_S", 0.1)
    monkeypatch.setattr(Detector, "judge", lambda *_: scoring_may_finish.wait(60) / 0)
    daemon = start_tiny_daemon(mode="continuous", metrics=address)
    exit_stack.callback(scoring_may_finish.set)
    receive_notifications(notify_socket, "STATUS=not ready: capture or scoring stalled")
    assert ReaderChecks(daemon._resources.config).check_sockets().status == "fail"
    assert fetch_metrics(address)["blocked", "stall"] == 1
    notify_socket.settimeout(0.4)
    with pytest.raises(TimeoutError):
        receive_notifications(notify_socket, "WATCHDOG=1")
    notify_socket.close()


def test_startup_failure_reports_status_without_ready(
    notify_socket, cli, endpoint, events_endpoint, tmp_path
):
    endpoint_options = ["--endpoint", endpoint, "--events", events_endpoint]
    cli("serve", "--reader", "simulated", "--model", tmp_path, *endpoint_options, status=1)
    [notification] = receive_notifications(notify_socket, "STATUS=cannot start")
    assert "incomplete model directory" in notification


def test_reload_is_atomic(start_tiny_daemon, connect_socket, state_dir, tiny_models, tmp_path):
    overrides = {}
    start_tiny_daemon(update_config=lambda config: replace(config, **overrides))
    client = connect_socket()
    for invalid_overrides, expected_error in [
        ({"model": str(tiny_models[1]), "mode": "continuous"}, "mode needs a restart"),
        ({"model": str(tmp_path)}, "incomplete model"),
    ]:
        overrides = invalid_overrides
        with pytest.raises(ServiceError, match=expected_error):
            send_command(state_dir, ControlCommand("reload"))
        assert client.fetch_reply()["model"] == Model.read(tiny_models[0]).digest
    overrides = {"model": str(tiny_models[1])}
    reply = send_command(state_dir, ControlCommand("reload"))
    assert reply.model == client.fetch_reply()["model"] == Model.read(tiny_models[1]).digest
    assert (state_dir / "control").stat().st_mode & 0o777 == 0o600


def test_sighup_triggers_reload(
    spawn_cli, connect_socket, tiny_models, state_dir, endpoint, events_endpoint, tmp_path
):
    config_path = tmp_path / "pad.toml"
    config_path.write_text(f'model = "{tiny_models[0]}"')
    path_options = ["--state-dir", state_dir, "--endpoint", endpoint, "--events", events_endpoint]
    daemon_process = spawn_cli("serve", "--config", config_path, "--reader", "simulated", *path_options)
    client = connect_socket()
    client.fetch_reply("status")
    config_path.write_text(f'model = "{tiny_models[1]}"')
    daemon_process.send_signal(signal.SIGHUP)
    client.wait_for_status(model=Model.read(tiny_models[1]).digest)


def test_camera_lease_is_exclusive_and_daemon_resumes_after_release(
    start_tiny_daemon, connect_socket, state_dir
):
    reader, config = InstrumentedReader(), Config(state_dir=str(state_dir))
    start_tiny_daemon(reader)
    client = connect_socket()
    client.send_request(timeout_ms=1000 * encode_scenario_timeout(NO_FINGER))
    client.wait_for_status(pending=1)
    with lease_cameras(config):
        assert not reader.is_open
        assert [client.receive_reply()["reason"], client.fetch_reply()["reason"]] == ["maintenance"] * 2
        with pytest.raises(ServiceError, match="another setup"), lease_cameras(config):
            pass
    client.wait_for_status(ready=True)
    assert client.fetch_reply()["verdict"] == "live"


def test_daemon_started_during_lease_opens_cameras_after_holder_dies(
    start_tiny_daemon, connect_socket, state_dir
):
    state_dir.mkdir()
    lease_script = f"""
from raspireader_pad.config import Config
from raspireader_pad.service.camera_lock import lease_cameras
with lease_cameras(Config(state_dir={str(state_dir)!r})):
    input("leased\\n")"""
    reader = InstrumentedReader()
    with subprocess.Popen(
        [sys.executable, "-c", lease_script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as lease_process:
        lease_process.stdout.readline()
        start_tiny_daemon(reader)
        client = connect_socket()
        assert (client.fetch_reply()["reason"], reader.is_open) == ("maintenance", False)
        lease_process.kill()
    client.wait_for_status(ready=True)


def test_example_config_lists_every_key_with_its_default(tmp_path):
    paragraphs = EXAMPLE_CONFIG_TEXT.split("\n\n")
    defaults_text = "\n".join(text for text in paragraphs if "# Example." not in text)
    (tmp_path / "pad.toml").write_text(re.sub(r"(?m)^#(?=\w)", "", defaults_text))
    assert read_toml(tmp_path / "pad.toml", Config) == Config()
    for key in Config.__struct_fields__:
        [paragraph] = [text for text in paragraphs if re.search(rf"(?m)^(#{key} =|\[{key}\])", text)]
        assert ("(restart)" in paragraph) == (key not in RELOADABLE_KEYS), key
