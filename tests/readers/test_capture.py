"""Captures through the real picamera2 on a fake libcamera."""

import time
from itertools import count

import cv2
import numpy as np
import pytest
from msgspec.structs import replace
from support.degradations import add_ambient_light, add_motion_blur, erase_half, reduce_contrast
from support.reader import wait_until

from raspireader_pad import Detector
from raspireader_pad.errors import ConfigError
from raspireader_pad.readers import camera_reader
from raspireader_pad.readers.base import CaptureRequest
from raspireader_pad.readers.camera import list_camera_ids
from raspireader_pad.simulation import touch

FINGER_A, FINGER_B = (touch(7, subject=subject) for subject in (1, 2))
HARDWARE_OPTIONS = {
    "simultaneous": {},
    "multiplexer": {"arrangement": "multiplexer"},
    "one camera": {"views": ("ftir",)},
}
parametrize_hardware = pytest.mark.parametrize("options", HARDWARE_OPTIONS.values(), ids=HARDWARE_OPTIONS)
parametrize_arrangement = pytest.mark.parametrize("arrangement", ["simultaneous", "multiplexer"])


def matches_frames(presentation, frames):
    """Return whether each view equals its frame within the sensor noise."""
    views = presentation.views
    return views.keys() == frames.keys() and all(
        cv2.absdiff(views[view], frames[view]).max() <= 1 for view in views
    )


def wait_for_frames(camera, frame_count):
    """Wait until the camera has exposed `frame_count` more frames."""
    source, exposure_times = camera.source, []
    camera.source = lambda time_ns: exposure_times.append(time_ns) or source(time_ns)
    wait_until(lambda: len(exposure_times) >= frame_count)
    camera.source = source


@parametrize_hardware
def test_finger_is_captured_once_until_lifted(hardware_factory, options):
    hardware = hardware_factory(**options)
    assert (hardware.reader.last_error, hardware.lights_on) == (None, False)
    hardware.place_finger(FINGER_A)
    first = hardware.start_capture().get_presentation()
    assert matches_frames(first, hardware.render_frames(FINGER_A))
    assert (first.meta.profile, first.press, hardware.hints[-1]) == (hardware.profile, None, "lift")
    gap_ms = hardware.reader.view_gap_ms
    assert gap_ms is None if "views" in options else gap_ms > 0 if options else gap_ms <= 0.6 * 1000 / 15

    assert hardware.start_capture().wait_for_hint("lift").expire_deadline().get_error().reason == "timeout"
    second = hardware.start_capture().wait_for_hint("lift")
    hardware.lift_finger()
    second.wait_for_hint("place")
    hardware.place_finger(FINGER_B)
    assert matches_frames(second.get_presentation(), hardware.render_frames(FINGER_B))
    hardware.lift_finger()
    wait_until(lambda: not hardware.lights_on)


@parametrize_hardware
def test_acquired_frames_are_stable_and_released_after_an_error(hardware_factory, options, caplog):
    hardware = hardware_factory(**options)
    hardware.place_finger(FINGER_A)
    with pytest.raises(ZeroDivisionError), hardware.reader.acquire_frames(CaptureRequest()) as acquired:
        snapshot = acquired.copy()
        hardware.place_finger(FINGER_B)
        time.sleep(0.6)  # two cycles of the cameras' buffers
        assert all(
            np.array_equal(acquired.views[view], snapshot.views[view]) for view in hardware.profile.views
        )
        assert matches_frames(snapshot, hardware.render_frames(FINGER_A))
        raise ZeroDivisionError
    assert matches_frames(
        hardware.start_capture(same_finger=True).get_presentation(), hardware.render_frames(FINGER_B)
    )
    assert not any(image.base is not None for image in acquired.views.values())
    hardware.reader.__exit__()
    assert (hardware.reader.last_error, caplog.text) == (None, "")


@parametrize_hardware
def test_lift_is_detected_while_frames_are_acquired(hardware_factory, options):
    hardware = hardware_factory(**options)
    hardware.place_finger(FINGER_A)
    with hardware.reader.acquire_frames(CaptureRequest()):
        hardware.lift_finger()
        wait_until(lambda: not hardware.lights_on)
        hardware.place_finger(FINGER_B)
    assert matches_frames(hardware.start_capture().get_presentation(), hardware.render_frames(FINGER_B))


def test_acquired_frames_stay_valid_when_camera_stalls_and_reopens(hardware, caplog):
    hardware.place_finger(FINGER_A)
    with hardware.reader.acquire_frames(CaptureRequest()) as acquired:
        hardware.cameras["ftir"].stalled = True
        wait_until(lambda: hardware.reader.last_error)
        hardware.place_finger(FINGER_B)
        hardware.cameras["ftir"].stalled = False
        wait_until(lambda: not hardware.reader.last_error)
        assert matches_frames(acquired, hardware.render_frames(FINGER_A))
    assert matches_frames(
        hardware.start_capture(same_finger=True).get_presentation(), hardware.render_frames(FINGER_B)
    )
    assert "cleanly" not in caplog.text and "Traceback" not in caplog.text


def test_direct_camera_drops_no_frames_while_waiting_for_finger(hardware):
    """Otherwise the frame to pair is missing half the time, and the verdict is one period late."""
    capture = hardware.start_capture().wait_for_hint("place")
    camera, exposure_times = hardware.cameras["direct"], []
    source = camera.source
    camera.source = lambda time_ns: exposure_times.append(time_ns / 1e9) or source(time_ns)
    wait_until(lambda: len(exposure_times) > 10 and np.diff(exposure_times[-10:]).max() < 1.5 / 15, 30)
    assert capture.expire_deadline().get_error().reason == "timeout"


@parametrize_hardware
def test_finger_swapped_just_before_request_is_captured(hardware_factory, options):
    hardware = hardware_factory(**options)
    frames_b = hardware.render_frames(FINGER_B)
    with hardware.reader.keep_lights_on():
        hardware.place_finger(FINGER_A)
        hardware.reader.capture_raw_frames("ftir")
        wait_for_frames(hardware.cameras["ftir"], 3)  # the buffers now hold valid frames of the first finger
        hardware.show_frames(**frames_b)
        assert matches_frames(hardware.reader.capture_presentation(CaptureRequest()), frames_b)


def test_frames_exposed_before_request_are_not_used(hardware):
    hardware.place_finger(FINGER_A)
    source, frames_b, arrival_time = (
        hardware.cameras["ftir"].source,
        hardware.render_frames(FINGER_B),
        time.monotonic() + 0.6,
    )

    def render_swapped_finger(time_ns):
        if time_ns / 1e9 > arrival_time - 0.1:
            hardware.show_frames(**frames_b)
        return source(time_ns)

    hardware.cameras["ftir"].source = render_swapped_finger
    assert matches_frames(hardware.start_capture(arrival_time=arrival_time).get_presentation(), frames_b)


def test_lift_between_requests_is_recorded(hardware, monkeypatch):
    monkeypatch.setattr(camera_reader, "LIFT_MONITOR_DURATION_S", 60)
    hardware.place_finger(FINGER_A)
    hardware.start_capture().get_presentation()
    hardware.lift_finger()
    wait_until(lambda: not hardware.lights_on)
    hardware.place_finger(FINGER_B)
    assert matches_frames(hardware.start_capture().get_presentation(), hardware.render_frames(FINGER_B))


def test_reduced_pressure_is_not_a_lift(hardware):
    frames = hardware.render_frames(FINGER_A)
    hardware.show_frames(**frames)
    hardware.start_capture().get_presentation()
    hardware.show_frames(**frames | {"ftir": reduce_contrast(frames["ftir"], 0.5)})
    second = hardware.start_capture().wait_for_hint("lift")
    wait_for_frames(hardware.cameras["ftir"], 6)
    hardware.show_frames(**frames)
    wait_for_frames(hardware.cameras["ftir"], 4)
    assert second.expire_deadline().get_error().reason == "timeout"


def test_lights_turn_off_on_every_exit_path(hardware, monkeypatch):
    capture = hardware.start_capture().wait_for_hint("place")
    assert hardware.lights_on
    assert (capture.expire_deadline().get_error().reason, hardware.lights_on) == ("timeout", False)

    capture = hardware.start_capture().wait_for_hint("place")
    capture.request.cancelled.set()
    assert (capture.get_error().reason, hardware.lights_on) == ("cancelled", False)

    with pytest.raises(ZeroDivisionError):
        hardware.reader.capture_presentation(CaptureRequest(on_hint=lambda hint: 1 / 0))
    assert not hardware.lights_on

    monkeypatch.setattr(camera_reader, "LIFT_MONITOR_DURATION_S", 0.2)
    hardware.place_finger(FINGER_A)
    hardware.start_capture().get_presentation()
    wait_until(lambda: not hardware.lights_on)  # though the finger is never lifted

    capture = hardware.start_capture().wait_for_hint("lift")
    hardware.reader.__exit__()
    assert (capture.get_error().reason, hardware.lights_on) == ("cancelled", False)


def test_invalid_placement_receives_hints_until_corrected(hardware):
    frames = hardware.render_frames(FINGER_A)
    ftir = frames["ftir"]
    fingertip = np.full_like(ftir, ftir.min())
    fingertip[190:330, 130:230] = ftir[190:330, 130:230]
    off_centre = cv2.warpAffine(
        ftir, np.float32([[1, 0, 150], [0, 1, 0]]), ftir.shape[1::-1], borderValue=(12,) * 3
    )
    for image, hint in (fingertip, "press_harder"), (off_centre, "move"):
        hardware.show_frames(**frames | {"ftir": image})
        assert (
            hardware.start_capture().wait_for_hint(hint).expire_deadline().get_error().reason
            == "partial_finger"
        )
    capture = hardware.start_capture().wait_for_hint("move")
    hardware.show_frames(**frames)
    assert matches_frames(capture.get_presentation(), frames)


def test_moving_finger_is_not_captured(hardware):
    hardware.place_finger(FINGER_A)
    source, steps = hardware.cameras["ftir"].source, count()
    hardware.cameras["ftir"].source = lambda time_ns: np.roll(source(time_ns), 2 * next(steps), axis=0)
    capture = hardware.start_capture().wait_for_hint("hold_still")
    wait_for_frames(hardware.cameras["ftir"], 8)
    assert capture.expire_deadline().get_error().reason == "finger_moved"


@pytest.mark.parametrize(
    ("view", "degrade"),
    [
        ("ftir", erase_half),
        ("ftir", lambda image: add_motion_blur(image, 30)),
        ("direct", lambda image: np.roll(image, 30, 0)),
    ],
    ids=["partial", "smeared", "moved"],
)
def test_detector_rejects_degraded_capture_that_passes_contact_checks(
    hardware, model_dir, view, degrade, monkeypatch
):
    monkeypatch.setattr("raspireader_pad.readers.contact._MAX_CENTROID_OFFSET", 1)
    frames = hardware.render_frames(FINGER_A)
    hardware.show_frames(**frames | {view: degrade(frames[view])})
    assert Detector(model_dir).judge(hardware.start_capture().get_presentation()).verdict == "retry"


@pytest.mark.parametrize("change", ["another finger", "moved"])
def test_change_during_multiplexer_switch_restarts_capture(hardware_factory, change):
    hardware = hardware_factory(arrangement="multiplexer")
    frames_a = hardware.render_frames(FINGER_A)
    changed_frames = (
        hardware.render_frames(FINGER_B)
        if change == "another finger"
        else {view: np.roll(frames_a[view], 3, 0) for view in frames_a}
    )
    hardware.show_frames(**frames_a)
    source, exposures = hardware.cameras["ftir"].source, []
    direct_source = hardware.cameras["direct"].source
    hardware.cameras["direct"].source = lambda time_ns: exposures.append(time_ns) or direct_source(time_ns)

    def render_changed_finger(time_ns):
        if exposures:  # the direct view has been captured
            hardware.show_frames(**changed_frames)
        return source(time_ns)

    hardware.cameras["ftir"].source = render_changed_finger
    assert matches_frames(hardware.start_capture().get_presentation(), changed_frames)


@parametrize_arrangement
def test_latent_print_is_rejected_and_does_not_block_next_finger(hardware_factory, arrangement):
    hardware = hardware_factory(arrangement=arrangement)
    residue = reduce_contrast(hardware.render_frames(FINGER_A)["ftir"], 0.5)
    hardware.show_frames(ftir=residue)
    assert hardware.start_capture().wait_for_hint("place").expire_deadline().get_error().reason == "no_finger"
    frames_b = hardware.render_frames(FINGER_B)
    frames_b["ftir"] = np.maximum(frames_b["ftir"], residue)
    hardware.show_frames(**frames_b)
    assert matches_frames(hardware.start_capture().get_presentation(), frames_b)


def test_residue_of_captured_finger_counts_as_lift(hardware):
    frames_a = hardware.render_frames(FINGER_A)
    hardware.show_frames(**frames_a)
    hardware.start_capture().get_presentation()
    hardware.show_frames(ftir=reduce_contrast(frames_a["ftir"], 0.45))
    assert hardware.start_capture().wait_for_hint("place").expire_deadline().get_error().reason == "no_finger"


def test_residue_counts_as_lift_after_finger_hovered_over_it(hardware):
    frames = hardware.render_frames(FINGER_A)
    residue = reduce_contrast(frames["ftir"], 0.45)
    hardware.show_frames(**frames)
    hardware.start_capture().get_presentation()
    hardware.show_frames(direct=frames["direct"], ftir=residue)
    capture = hardware.start_capture().wait_for_hint("lift")
    wait_for_frames(hardware.cameras["ftir"], 5)
    hardware.show_frames(ftir=residue)
    assert capture.wait_for_hint("place").expire_deadline().get_error().reason == "no_finger"


def test_single_camera_treats_faint_print_as_empty_platen(hardware_factory):
    hardware = hardware_factory(views=("ftir",))
    hardware.show_frames(ftir=reduce_contrast(hardware.render_frames(FINGER_A)["ftir"], 0.12))
    capture = hardware.start_capture().wait_for_hint("place")
    wait_for_frames(hardware.cameras["ftir"], 4)
    assert capture.expire_deadline().get_error().reason == "timeout"


@pytest.mark.parametrize("grey_levels", [100, 300])
def test_overexposure_is_reported_as_too_bright(hardware, grey_levels):
    hardware.show_frames(
        **{
            view: add_ambient_light(frame, grey_levels)
            for view, frame in hardware.render_frames(FINGER_A).items()
        }
    )
    capture = hardware.start_capture().wait_for_hint("place")
    wait_for_frames(hardware.cameras["ftir"], 4)
    assert capture.expire_deadline().get_error().reason == "too_bright"


def test_cameras_are_selected_by_id_not_index(hardware_factory):
    def swap_cameras(hardware):
        direct, ftir = hardware.cameras["direct"], hardware.cameras["ftir"]
        direct.source, ftir.source = ftir.source, direct.source
        settings = hardware.profile.cameras
        swapped_settings = {
            "direct": replace(settings["direct"], id=ftir.id),
            "ftir": replace(settings["ftir"], id=direct.id),
        }
        hardware.profile = replace(hardware.profile, cameras=swapped_settings)

    hardware = hardware_factory(swap_cameras)
    hardware.place_finger(FINGER_A)
    assert matches_frames(hardware.start_capture().get_presentation(), hardware.render_frames(FINGER_A))


@parametrize_arrangement
def test_raw_frames_need_no_geometry_and_apply_camera_settings(hardware_factory, arrangement):
    def remove_geometry(hardware):
        dim_settings = replace(hardware.profile.cameras["direct"], exposure_us=5000, flip="vertical")
        hardware.profile = replace(
            hardware.profile, views={}, cameras=hardware.profile.cameras | {"direct": dim_settings}
        )

    hardware = hardware_factory(remove_geometry, arrangement=arrangement)
    assert list_camera_ids() == [camera.id for camera in hardware.cameras.values()]
    frames = hardware.render_frames(FINGER_A)
    hardware.show_frames(**frames)
    raw_frames = hardware.reader.capture_raw_frames()
    assert cv2.absdiff(raw_frames["ftir"], frames["ftir"]).max() <= 1
    assert cv2.absdiff(raw_frames["direct"], frames["direct"][::-1] // 2).max() <= 2
    assert not hardware.lights_on
    with pytest.raises(ConfigError, match="no geometry for the direct camera"):
        hardware.reader.capture_presentation(CaptureRequest())


@parametrize_arrangement
def test_press_follows_touch_without_lift(hardware_factory, arrangement):
    hardware = hardware_factory(arrangement=arrangement)
    hardware.queue_fingers(FINGER_A)
    hardware.start_capture().get_presentation()
    hardware.hints.clear()
    pressed = hardware.start_capture(press=True, same_finger=True).get_presentation()
    assert hardware.hints == ["hold_still", "press_harder", "lift"]
    assert matches_frames(pressed, hardware.render_frames(FINGER_A))
    frames, times_ms = pressed.press.frames, pressed.press.times_ms
    assert (
        len(frames) == len(times_ms)
        and times_ms[0] == 0
        and times_ms[-1] >= 2000
        and (np.diff(times_ms) > 0).all()
    )
    # The frames must match the simulator's clips, which models are trained on.
    simulated = FINGER_A.render_clip(hardware.profile).frames
    for recorded, expected in (frames[0], simulated[0]), (frames[-1], simulated[-1]):
        assert np.corrcoef(recorded.ravel(), expected.ravel())[0, 1] > 0.95
        assert recorded.mean() == pytest.approx(expected.mean(), abs=6)
    assert frames[-1].mean() < frames[0].mean() - 5


def test_lift_ends_press_recording(hardware, monkeypatch):
    monkeypatch.setattr("raspireader_pad.readers.capture.PRESS_DURATION_S", 600)
    hardware.place_finger(FINGER_A)
    capture = hardware.start_capture(press=True).wait_for_hint("press_harder")
    hardware.lift_finger()
    assert all(frame.min() < 150 for frame in capture.get_presentation().press.frames)
