"""Each camera fault is reported as a `fault`, and the reader recovers when it clears."""

import time
from functools import partial
from itertools import cycle

import numpy as np
import pytest
from msgspec.structs import replace
from support.reader import wait_until

from raspireader_pad.readers.lights import Lights
from raspireader_pad.simulation import touch

FINGER = touch(7, subject=1)


def create_looping_source(camera, length):
    live_source, recorded = camera.source, []

    def generate_frames():
        while len(recorded) < length:
            recorded.append(live_source(0))
            yield recorded[-1]
        yield from cycle(recorded)

    stream = generate_frames()
    return lambda time_ns: next(stream)


def create_noise_source(camera):
    rng, shape = np.random.default_rng(0), camera.source(0).shape
    return lambda time_ns: rng.integers(0, 256, shape, np.uint8)


# The fake camera's attribute, a factory for its faulty value, the expected reason, and alternative messages.
FAULTS = {
    "stalled": ("stalled", lambda camera: True, "camera_lost", "stopped sending"),
    "unplugged": ("unplugged", lambda camera: True, "camera_lost", "stopped sending|is missing"),
    "frozen": ("source", partial(create_looping_source, length=1), "bad_frames", "duplicate frames"),
    "looping": ("source", partial(create_looping_source, length=3), "bad_frames", "duplicate frames"),
    "black": ("source", lambda camera: np.zeros((8, 8), np.uint8), "bad_frames", "blank"),
    "noise": ("source", create_noise_source, "bad_frames", "noise"),
    "exposure": (
        "metadata_overrides",
        lambda camera: {"ExposureTime": 20_000},
        "bad_frames",
        "ExposureTime 20000",
    ),
    "white balance": (
        "metadata_overrides",
        lambda camera: {"ColourGains": (2.0, 1.5)},
        "bad_frames",
        "ColourGains",
    ),
    "stopped clock": (
        "metadata_overrides",
        lambda camera: {"SensorTimestamp": 10**9},
        "bad_frames",
        "timestamps",
    ),
}


@pytest.mark.parametrize(
    ("fault", "view", "arrangement"),
    [
        *((fault, ("ftir", "direct")[index % 2], "simultaneous") for index, fault in enumerate(FAULTS)),
        ("stalled", "direct", "multiplexer"),
        ("frozen", "ftir", "multiplexer"),
    ],
)
def test_camera_fault_is_reported_and_reader_recovers(hardware_factory, fault, view, arrangement):
    attribute, create_faulty_value, reason, messages = FAULTS[fault]
    hardware = hardware_factory(arrangement=arrangement)
    camera = hardware.cameras[view]
    original_value = getattr(camera, attribute)
    if fault != "looping":  # a loop's first frames are unique, so they are valid
        hardware.place_finger(FINGER)
    setattr(camera, attribute, create_faulty_value(camera))
    error = hardware.start_capture().get_error()
    assert (error.reason.verdict, error.reason) == ("fault", reason)
    assert f"the {view} camera" in error.detail and any(
        message in error.detail for message in messages.split("|")
    )
    assert hardware.reader.last_error
    setattr(camera, attribute, original_value)
    wait_until(lambda: hardware.reader.last_error is None and not hardware.lights_on)
    hardware.place_finger(FINGER)
    assert hardware.start_capture().get_presentation().views.keys() == {"direct", "ftir"}


@pytest.mark.parametrize("arrangement", ["simultaneous", "multiplexer"])
def test_frozen_direct_camera_is_rejected_despite_valid_finger(hardware_factory, arrangement):
    hardware = hardware_factory(arrangement=arrangement)
    hardware.place_finger(FINGER)
    with hardware.reader.keep_lights_on():
        hardware.reader.capture_raw_frames("ftir")
        hardware.cameras["direct"].source = hardware.cameras["direct"].source(0)
        hardware.reader.capture_raw_frames("direct")
        assert hardware.start_capture().get_error().reason == "bad_frames"


def test_stall_during_short_request_is_a_fault(hardware, monkeypatch):
    monkeypatch.setattr("raspireader_pad.readers.camera.FRAME_TIMEOUT_S", 600)
    hardware.cameras["ftir"].stalled = True
    assert hardware.start_capture(deadline=time.monotonic() + 1.5).get_error().reason == "camera_lost"


def test_idle_reader_detects_stalled_camera(hardware):
    hardware.cameras["direct"].stalled = True
    wait_until(lambda: "the direct camera" in (hardware.reader.last_error or ""))


def test_reader_opens_with_missing_camera_and_does_not_substitute_another(hardware_factory):
    hardware = hardware_factory(lambda hardware: setattr(hardware.cameras["direct"], "unplugged", True))
    assert (
        f"the direct camera is missing: its id is {hardware.cameras['direct'].id}"
        in hardware.reader.last_error
    )
    hardware.place_finger(FINGER)
    assert hardware.start_capture().get_error().reason == "camera_lost"
    hardware.cameras["direct"].unplugged = False
    assert hardware.start_capture().get_presentation().views.keys() == {"direct", "ftir"}


def test_blocked_driver_call_stops_heartbeat_and_request_still_returns(hardware_factory):
    hardware = hardware_factory(arrangement="multiplexer")
    hardware.place_finger(FINGER)
    hardware.cameras["direct"].responsive.clear()
    try:
        capture = hardware.start_capture().wait_for_hint("hold_still")
        wait_until(lambda: time.monotonic() - hardware.reader.heartbeat_time > 1.5)
        heartbeat_time = hardware.reader.heartbeat_time
        assert (capture.expire_deadline().get_error().reason, hardware.lights_on) == ("camera_lost", False)
        assert hardware.reader.last_error and hardware.reader.heartbeat_time == heartbeat_time
    finally:
        hardware.cameras["direct"].responsive.set()
    wait_until(lambda: hardware.reader.last_error is None)
    assert hardware.start_capture().get_presentation().views.keys() == {"direct", "ftir"}


def test_unsupported_sensor_mode_is_not_replaced_by_nearest(hardware_factory):
    def set_unsupported_mode(hardware):
        settings = replace(hardware.profile.cameras["ftir"], sensor_size=(1280, 720))
        hardware.profile = replace(hardware.profile, cameras={"ftir": settings})

    assert (
        "1280×720 mode; the nearest is"
        in hardware_factory(set_unsupported_mode, views=("ftir",)).reader.last_error
    )


def test_busy_pin_is_a_fault_until_released(hardware_factory):
    other_lights = Lights((20,))
    hardware = hardware_factory(lambda hardware: other_lights.turn_on(), views=("ftir",))
    assert "the lights cannot be driven" in hardware.reader.last_error
    other_lights.close()
    wait_until(lambda: hardware.reader.last_error is None)


def test_frames_exceeding_max_skew_are_not_paired(hardware, monkeypatch):
    monkeypatch.setattr("raspireader_pad.readers.capture.MAX_SKEW_PERIODS", 0)
    monkeypatch.setattr("raspireader_pad.readers.capture._MAX_UNPAIRED_FRAMES", 3)
    hardware.place_finger(FINGER)
    error = hardware.start_capture().get_error()
    assert error.reason == "bad_frames" and "ms apart" in error.detail
