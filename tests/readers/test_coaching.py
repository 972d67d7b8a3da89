"""Guidance and `min_quality`, from the libcamera stub through the daemon to a client."""

import tempfile
import threading
from pathlib import Path

import cv2
import pytest
from camera_daemon import PROFILE, build_camera_config
from support.daemon import run_daemon
from support.reader import FakeReaderHardware
from tiny_model import write_model

from raspireader_pad.readers import capture
from raspireader_pad.readers.configuration import get_profile_path, write_profile
from raspireader_pad.simulation import touch

TIMEOUT_S = 60
MIN_QUALITY = 40


@pytest.fixture(scope="module")
def clear_frames():
    return {view: touch(7, subject=1).photograph(view, PROFILE, 0.5) for view in PROFILE.views}


@pytest.fixture(scope="module")
def blurred_frames(clear_frames):
    """The same finger, with part of its contact blurred."""
    ftir = clear_frames["ftir"].copy()
    row_count = ftir.shape[0] * 2 // 5
    ftir[:row_count] = cv2.blur(ftir, (15, 15))[:row_count]
    return clear_frames | {"ftir": ftir}


@pytest.fixture
def hardware(exit_stack):
    """Fake hardware with a daemon, whose `client` is attached."""
    hardware = exit_stack.enter_context(FakeReaderHardware(PROFILE))
    directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="pad-")))
    write_profile(get_profile_path(directory), hardware.profile)
    model = write_model(directory / "tiny", profile=hardware.profile)
    hardware.client = exit_stack.enter_context(run_daemon(build_camera_config(directory, model)))
    return hardware


def run_guided_request(hardware, actions_by_hint, **options):
    """Return the result, and each guidance message as (hint, finger_present, captured)."""
    guidance = []

    def follow_guidance(item):
        guidance.append((item.hint, item.finger_present, item.captured))
        actions_by_hint.get(item.hint, lambda: None)()

    return hardware.client.verify(TIMEOUT_S, on_guidance=follow_guidance, **options), guidance


def test_completed_capture_is_distinguished_from_a_required_lift(hardware, clear_frames):
    actions = {"place": lambda: hardware.show_frames(**clear_frames)}
    result, guidance = run_guided_request(hardware, actions)
    assert result.verdict == "live"
    assert guidance == [("place", False, False), ("hold_still", True, False), ("lift", True, True)]
    cancel = threading.Event()
    result, guidance = run_guided_request(hardware, {"lift": cancel.set}, cancel=cancel)
    assert (result.reason, guidance) == ("cancelled", [("lift", True, False)])


def test_coached_finger_is_accepted_once_it_improves(hardware, blurred_frames, clear_frames, monkeypatch):
    monkeypatch.setattr(capture, "COACHING_DURATION_S", 600)
    actions = {
        "place": lambda: hardware.show_frames(**blurred_frames),
        "press_harder": lambda: hardware.show_frames(**clear_frames),
    }
    result, guidance = run_guided_request(hardware, actions, min_quality=MIN_QUALITY)
    assert result.verdict == "live" and result.quality >= MIN_QUALITY
    assert ("press_harder", True, False) in guidance
    assert sum(hardware.client.status().verdicts.values()) == 1


def test_finger_that_does_not_improve_gets_retry(hardware, blurred_frames, monkeypatch):
    monkeypatch.setattr(capture, "COACHING_DURATION_S", 0.5)
    hardware.show_frames(**blurred_frames)
    result, guidance = run_guided_request(hardware, {}, min_quality=MIN_QUALITY)
    assert (result.verdict, result.reason, result.image) == ("retry", "low_quality", None)
    assert guidance[-2:] == [("press_harder", True, False), ("lift", True, False)]
