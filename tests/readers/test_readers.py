import time
from itertools import islice

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

from raspireader_pad.config import Config
from raspireader_pad.datasets.storage import save_presentation
from raspireader_pad.errors import ConfigError, UnscorableError
from raspireader_pad.profile import CameraSettings, reference_profile
from raspireader_pad.readers.base import CaptureRequest
from raspireader_pad.readers.configuration import create_reader, get_profile_path, read_profile, write_profile
from raspireader_pad.readers.replay import ReplayReader
from raspireader_pad.readers.simulated import SimulatedReader, generate_materials
from raspireader_pad.simulation import MATERIALS, simulate


@pytest.fixture
def replay_reader(tmp_path):
    for name, width in ("c.png", 203), ("a.png", 201):
        cv2.imwrite(str(tmp_path / name), np.random.default_rng(0).integers(0, 256, (200, width), np.uint8))
    (tmp_path / "b.png").write_bytes(b"corrupt")
    return ReplayReader(tmp_path)


def capture_width_or_reason(reader, request):
    try:
        return reader.capture_presentation(request).views["processed"].shape[1]
    except UnscorableError as error:
        return error.reason


def test_replay_is_ordered_and_continues_after_corrupt_file(replay_reader):
    outcomes = [capture_width_or_reason(replay_reader, CaptureRequest()) for _ in range(5)]
    assert outcomes == [201, "unreadable_input", 203, "replay_finished", "replay_finished"]


def test_terminated_request_consumes_no_presentation(replay_reader):
    expired, cancelled = CaptureRequest(deadline=time.monotonic()), CaptureRequest()
    cancelled.cancelled.set()
    assert [
        capture_width_or_reason(replay_reader, request) for request in (expired, cancelled, CaptureRequest())
    ] == [
        "timeout",
        "cancelled",
        201,
    ]


def test_simulated_reader_is_deterministic_and_follows_material_sequence():
    profile = reference_profile(500)
    reader, second_reader = SimulatedReader(profile), SimulatedReader(profile)
    for material in islice(generate_materials(), 3):
        presentation = reader.capture_presentation(CaptureRequest())
        assert (presentation.meta.material, presentation.meta.simulated) == (material, True)
        assert presentation.views["ftir"].shape[1::-1] == profile.views["ftir"].size
        assert np.array_equal(
            presentation.views["ftir"], second_reader.capture_presentation(CaptureRequest()).views["ftir"]
        )


def test_material_sequence_covers_all_materials():
    assert set(islice(generate_materials(), 2 * len(MATERIALS))) == {None, *MATERIALS}


def test_follow_up_press_uses_same_simulated_finger():
    reader, hints = SimulatedReader(reference_profile(500)), []
    touched = reader.capture_presentation(CaptureRequest())
    pressed = reader.capture_presentation(CaptureRequest(press=True, same_finger=True, on_hint=hints.append))
    assert touched.press is None and len(pressed.press.frames) > 1
    assert np.array_equal(touched.views["ftir"], pressed.views["ftir"])
    assert hints == ["press_harder", "lift"]
    assert reader.capture_presentation(CaptureRequest()).meta.subject != touched.meta.subject


def test_stored_clip_is_returned_only_for_press_request(tmp_path):
    stored = simulate(7, subject=1, profile=reference_profile(500), press=True)
    save_presentation(stored, tmp_path / "a")
    save_presentation(simulate(7, subject=1, profile=reference_profile(500)), tmp_path / "b")
    reader = ReplayReader(tmp_path)
    assert reader.capture_presentation(CaptureRequest()).press is None
    assert np.array_equal(
        reader.capture_presentation(CaptureRequest(press=True, same_finger=True)).press.frames,
        stored.press.frames,
    )
    assert capture_width_or_reason(reader, CaptureRequest(press=True)) == "wrong_input"


@pytest.fixture
def profile():
    geometry = reference_profile(500)
    cameras = {
        view: CameraSettings(id=f'/base/"{view}"', size=view_geometry.size)
        for view, view_geometry in geometry.views.items()
    }
    return replace(geometry, cameras=cameras, arrangement="multiplexer")


def test_profile_file_round_trip(tmp_path, profile):
    for expected in profile, replace(profile, views={}), reference_profile():
        write_profile(tmp_path / "profile.toml", expected)
        assert read_profile(tmp_path / "profile.toml") == expected


@pytest.mark.parametrize(
    ("valid_text", "invalid_text", "message"),
    [
        ("exposure_us", "exposure", "did you mean 'exposure_us'"),
        ('"multiplexer"', '"Multiplexer"', "did you mean 'multiplexer'"),
        ('\\"direct', '\\"ftir', "duplicate ids"),
        ("    20,", "    16,", "duplicate pins"),
        ("cameras.direct", "cameras.processed", "cameras.processed is invalid"),
    ],
)
def test_invalid_profile_error_names_cause(tmp_path, profile, valid_text, invalid_text, message):
    path = tmp_path / "profile.toml"
    write_profile(path, profile)
    path.write_text(path.read_text().replace(valid_text, invalid_text))
    with pytest.raises(ConfigError, match=message):
        read_profile(path)


def test_camera_reader_requires_own_profile_with_geometry(tmp_path, profile):
    config = Config(state_dir=str(tmp_path))
    with pytest.raises(ConfigError, match="has no profile"):
        create_reader(config, profile)
    write_profile(get_profile_path(tmp_path), replace(profile, views={}))
    with pytest.raises(ConfigError, match="no geometry"):
        create_reader(config, profile)
