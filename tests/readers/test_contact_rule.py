"""One contact answers one request, and `ready` follows the light: the daemon on the real picamera2."""

import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from camera_daemon import PROFILE, build_camera_config
from support.daemon import fetch_metrics, run_daemon
from support.degradations import add_ambient_light
from support.reader import FakeReaderHardware, wait_until
from tiny_model import write_model

from raspireader_pad.config import Config
from raspireader_pad.readers import camera_reader, illumination
from raspireader_pad.readers.configuration import get_profile_path, write_profile
from raspireader_pad.service import readiness
from raspireader_pad.service.camera_lock import lease_cameras
from raspireader_pad.service.control import ControlCommand, send_command
from raspireader_pad.setup.reader_checks import ReaderChecks
from raspireader_pad.simulation import touch

TIMEOUT_S = 60


@pytest.fixture(scope="module")
def finger_frames():
    finger = touch(7, subject=1)
    return {view: finger.photograph(view, PROFILE, 0.0) for view in PROFILE.views}


class Kiosk:
    def __init__(self, exit_stack, **settings):
        self.hardware = exit_stack.enter_context(FakeReaderHardware(PROFILE))
        self.directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="pad-")))
        write_profile(get_profile_path(self.directory), self.hardware.profile)
        model = write_model(self.directory / "tiny", profile=self.hardware.profile)
        self.config = build_camera_config(self.directory, model, **settings)
        self._executor = exit_stack.enter_context(ThreadPoolExecutor(2))
        self._daemon_stack = exit_stack.enter_context(ExitStack())
        self.restart_daemon()

    def restart_daemon(self):
        self._daemon_stack.close()
        self.client = self._daemon_stack.enter_context(run_daemon(self.config))

    def start_request(self):
        """Return the future of a request, with its `cancel_event` attached."""
        self.hardware.hints.clear()
        cancel_event = threading.Event()
        future = self._executor.submit(self.client.verify, TIMEOUT_S, cancel=cancel_event)
        future.cancel_event = cancel_event
        return future

    def wait_for_hint(self, hint):
        wait_until(lambda: hint in self.hardware.hints)

    def wait_for_status(self, **expected):
        wait_until(
            lambda: all(
                getattr(self.client.status(TIMEOUT_S), key) == value for key, value in expected.items()
            )
        )

    def show_for_frame_count(self, frame_count, **frames):
        camera, exposure_times = self.hardware.cameras["ftir"], []
        self.hardware.show_frames(**frames)
        source = camera.source
        camera.source = lambda time_ns: exposure_times.append(time_ns) or source(time_ns)
        wait_until(lambda: len(exposure_times) > frame_count)
        camera.source = source

    def assert_finger_is_refused(self, frames):
        request = self.start_request()
        self.show_for_frame_count(5, **frames)
        self.wait_for_hint("lift")
        request.cancel_event.set()
        assert request.result().reason == "cancelled"


def dim_frames(frames, divisor):
    return {view: frame // divisor for view, frame in frames.items()}


def check_lights(config: Config):
    checks = ReaderChecks(config)
    checks.check_profile()
    return checks.check_lights()


def test_resting_finger_answers_one_request_whatever_happens_in_between(exit_stack, finger_frames):
    kiosk = Kiosk(exit_stack)
    kiosk.hardware.show_frames(**finger_frames)
    assert kiosk.client.verify(TIMEOUT_S).verdict == "live"
    for frame_count, divisor in (3, 100), (9, 12):
        kiosk.show_for_frame_count(frame_count, **dim_frames(finger_frames, divisor))
        kiosk.hardware.show_frames(**finger_frames)
        kiosk.wait_for_status(ready=True)
        kiosk.assert_finger_is_refused(finger_frames)
    send_command(kiosk.directory, ControlCommand("reload"))
    kiosk.assert_finger_is_refused(finger_frames)
    kiosk.restart_daemon()
    kiosk.assert_finger_is_refused(finger_frames)
    kiosk.hardware.lift_finger()
    kiosk.wait_for_status(contact="available")
    kiosk.hardware.show_frames(**finger_frames)
    kiosk.restart_daemon()  # no request has seen this finger
    assert kiosk.client.verify(TIMEOUT_S).verdict == "live"


def test_finger_of_cancelled_request_or_lease_answers_no_other_request(exit_stack, finger_frames):
    kiosk = Kiosk(exit_stack)
    camera, steps = kiosk.hardware.cameras["ftir"], count()
    source = camera.source
    camera.source = lambda time_ns: np.roll(source(time_ns), 2 * next(steps) % 22, axis=0)
    kiosk.hardware.show_frames(**finger_frames)
    first = kiosk.start_request()
    kiosk.wait_for_hint("hold_still")
    second = kiosk.start_request()
    kiosk.wait_for_status(pending=2)
    first.cancel_event.set()
    assert first.result().reason == "cancelled"
    camera.source = source
    kiosk.show_for_frame_count(6, **finger_frames)
    assert (second.done(), kiosk.client.status(TIMEOUT_S).contact) == (False, "awaiting_lift")
    second.cancel_event.set()
    assert second.result().reason == "cancelled"
    kiosk.hardware.lift_finger()
    kiosk.wait_for_status(contact="available")
    with lease_cameras(kiosk.config):
        kiosk.hardware.show_frames(**finger_frames)
    kiosk.wait_for_status(ready=True)
    kiosk.assert_finger_is_refused(finger_frames)


def test_late_lift_is_detected_with_no_request_even_if_it_leaves_residue(
    exit_stack, finger_frames, monkeypatch
):
    monkeypatch.setattr(camera_reader, "LIFT_MONITOR_DURATION_S", 0)
    kiosk = Kiosk(exit_stack)
    residue = np.maximum(finger_frames["ftir"] // 3, kiosk.hardware._empty_frames["ftir"])
    for frames_after_lift in {}, {"ftir": residue}:
        kiosk.hardware.show_frames(**finger_frames)
        assert kiosk.client.verify(TIMEOUT_S).verdict == "live"
        wait_until(lambda: not kiosk.hardware.lights_on)
        kiosk.hardware.show_frames(**frames_after_lift)
        kiosk.wait_for_status(contact="available")
    kiosk.hardware.show_frames(**finger_frames)
    assert kiosk.client.verify(TIMEOUT_S).verdict == "live"


@pytest.mark.parametrize("mode", ["request", "continuous"])
def test_dead_leds_and_ambient_light_are_reported_with_no_request(exit_stack, monkeypatch, mode):
    monkeypatch.setattr(illumination, "CHECK_INTERVAL_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    kiosk = Kiosk(exit_stack, metrics=address, mode=mode)
    empty_frames = kiosk.hardware._empty_frames
    flooded_frames = {view: add_ambient_light(frame, 150) for view, frame in empty_frames.items()}
    for blocker, frames in ("ambient_light", flooded_frames), ("lights", dim_frames(empty_frames, 4)):
        kiosk.hardware.show_frames(**frames)
        kiosk.wait_for_status(ready=False, cause=blocker)
        assert check_lights(kiosk.config).status == "fail"
        assert fetch_metrics(address)["blocked", blocker] == 1
    kiosk.hardware.lift_finger()
    kiosk.wait_for_status(ready=True)


def test_doctor_detects_dead_leds_without_daemon(exit_stack, tmp_path):
    hardware = exit_stack.enter_context(FakeReaderHardware(PROFILE))
    write_profile(get_profile_path(tmp_path), hardware.profile)
    hardware.show_frames(**dim_frames(hardware._empty_frames, 4))
    assert "LEDs do not illuminate" in check_lights(Config(state_dir=str(tmp_path))).detail
    assert check_lights(Config(state_dir=str(tmp_path), min_light_response=0)).status == "ok"


def test_repeatedly_overexposed_direct_view_is_reported(exit_stack, finger_frames, monkeypatch):
    monkeypatch.setattr(readiness, "_MAX_TOO_BRIGHT_COUNT", 1)
    kiosk = Kiosk(exit_stack)
    kiosk.hardware.show_frames(**finger_frames | {"direct": add_ambient_light(finger_frames["direct"], 200)})
    assert kiosk.client.verify(TIMEOUT_S).reason == "too_bright"
    assert kiosk.client.status(TIMEOUT_S).cause == "ambient_light"
    monkeypatch.setattr(readiness, "TOO_BRIGHT_EXPIRY_S", 0)
    assert kiosk.client.status(TIMEOUT_S).ready


@pytest.mark.parametrize("slow_step", ["opening", "first frame"])
def test_deadline_during_slow_multiplexer_switch_gives_retry(
    hardware_factory, finger_frames, monkeypatch, slow_step
):
    monkeypatch.setattr(camera_reader, "_MIN_SWITCH_TIMEOUT_S", 600)
    monkeypatch.setattr(camera_reader, "_TERMINATION_GRACE_S", 0 if slow_step == "opening" else 600)
    monkeypatch.setattr("raspireader_pad.readers.camera.FRAME_TIMEOUT_S", 600)
    hardware = hardware_factory(arrangement="multiplexer")
    direct = hardware.cameras["direct"]
    hardware.show_frames(**finger_frames)
    if slow_step == "opening":
        direct.responsive.clear()
    else:
        direct.stalled = True
    try:
        capture = hardware.start_capture().wait_for_hint("hold_still")
        time.sleep(1)  # longer than a streaming camera may go without a frame
        error = capture.expire_deadline().get_error()
    finally:
        direct.responsive.set()
    assert (error.reason.verdict, hardware.reader.last_error) == ("retry", None)
