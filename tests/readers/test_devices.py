"""Camera ids, the image processor's settings, and the release of descriptors and buffers."""

import gc
import os
import shutil
import time
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import pytest
from msgspec.structs import replace
from support.reader import FakeReaderHardware

from raspireader_pad.errors import UnscorableError
from raspireader_pad.profile import NO_PROCESSING, Processing, describe_processing_difference
from raspireader_pad.readers import tuning
from raspireader_pad.readers.camera import Camera, CameraGroup, list_camera_ids
from raspireader_pad.readers.configuration import read_profile, write_profile
from raspireader_pad.verdict import Reason

VERSION_1_PROFILE = Path(__file__).parents[1] / "compatibility/version_1/profile.toml"


@pytest.fixture
def pi5():
    with FakeReaderHardware(board="pi5", views=("ftir",), frame_rate=40) as hardware:
        yield hardware


@pytest.fixture
def disabled_gc():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def read_frame(camera):
    return camera.read_frame(time.monotonic(), lambda: None)


def get_enabled_stages(hardware, processing):
    Camera("ftir", replace(hardware.profile, processing=processing)).close()
    return hardware.cameras["ftir"].enabled_stages


def list_descriptor_targets():
    return [str(path.readlink()) for path in Path("/proc/self/fd").iterdir() if path.is_symlink()]


def test_camera_is_found_after_its_pcie_prefix_changes_but_not_in_another_socket(pi5):
    module = pi5.cameras["ftir"]
    module.id = module.id.replace("pcie@1000120000", "pcie@120000")
    with closing(Camera("ftir", pi5.profile)) as camera:
        assert read_frame(camera).size == pi5.profile.views["ftir"].size
    module.id = module.id.replace("i2c@88000", "i2c@80000")
    with pytest.raises(UnscorableError, match="ftir camera is missing"):
        Camera("ftir", pi5.profile)


@pytest.mark.parametrize(("denoise", "has_previous_finger"), [(True, True), (False, False)])
def test_only_denoise_mixes_the_previous_finger_into_a_frame(pi5, denoise, has_previous_finger):
    levels = iter([200, 0] * 1000)
    pi5.cameras["ftir"].source = lambda _: np.full((8, 8), next(levels), np.uint8)
    profile = replace(pi5.profile, processing=replace(NO_PROCESSING, denoise=denoise))
    with closing(Camera("ftir", profile)) as camera:
        read_frame(camera)
        assert (cv2.mean(read_frame(camera).copy_image())[0] not in (0, 200)) == has_previous_finger


def test_processing_follows_each_profile_although_the_camera_manager_was_running(pi5):
    one_stage = replace(NO_PROCESSING, adaptive_contrast=True)
    for processing in Processing(), NO_PROCESSING, one_stage, Processing():
        list_camera_ids()
        assert get_enabled_stages(pi5, processing) == processing.list_enabled_stages()


def test_deleted_tuning_copies_are_written_again(pi5):
    get_enabled_stages(pi5, NO_PROCESSING)
    shutil.rmtree(Path(os.environ["LIBCAMERA_IPA_CONFIG_PATH"].split(":")[0], "rpi"))
    list_camera_ids()
    assert get_enabled_stages(pi5, NO_PROCESSING) == []


def test_camera_does_not_open_with_processing_other_than_the_profile_s(pi5, monkeypatch):
    stock_profile = replace(pi5.profile, processing=Processing())
    with closing(Camera("ftir", stock_profile)), pytest.raises(UnscorableError, match="cannot apply"):
        Camera("ftir", pi5.profile)
    monkeypatch.setattr(tuning, "STOCK_DIRECTORIES", [])
    with pytest.raises(UnscorableError, match=r"no readable tuning file rpi/pisp/ov5647\.json"):
        Camera("ftir", pi5.profile)
    monkeypatch.undo()
    assert get_enabled_stages(pi5, NO_PROCESSING) == []


def test_stored_profile_keeps_the_processing_that_its_model_was_trained_with(tmp_path):
    stored = read_profile(VERSION_1_PROFILE)
    assert len(stored.processing.list_enabled_stages()) == 4
    changed = replace(stored, processing=Processing(sharpening=False))
    write_profile(tmp_path / "profile.toml", changed)
    assert read_profile(tmp_path / "profile.toml") == changed
    assert describe_processing_difference(stored, changed) == "processing.sharpening is false, expected true"
    assert describe_processing_difference(stored, stored) is None
    assert describe_processing_difference(replace(stored, cameras={}), changed) is None


@pytest.mark.parametrize(
    ("sensor", "changes", "message"),
    [
        ("imx708", {"gain": 1.0}, r"AnalogueGain .* its range is 1\.12281 to 16"),
        ("imx219", {"lens_position": 5.0}, "no focus motor"),
    ],
)
def test_unsupported_setting_is_named(sensor, changes, message):
    with FakeReaderHardware(sensor=sensor, views=("ftir",)) as hardware:
        profile = replace(
            hardware.profile, cameras={"ftir": replace(hardware.profile.cameras["ftir"], **changes)}
        )
        with closing(CameraGroup(profile)) as cameras, pytest.raises(UnscorableError, match=message):
            read_frame(cameras.open_camera("ftir"))


def test_busy_second_camera_suggests_a_multiplexer():
    with (
        FakeReaderHardware(arrangement="multiplexer") as hardware,
        closing(CameraGroup(replace(hardware.profile, arrangement="simultaneous"))) as cameras,
    ):
        cameras.open_camera("direct")
        with pytest.raises(UnscorableError, match=r"Device or resource busy.*--arrangement multiplexer"):
            cameras.open_camera("ftir")


def test_failed_opens_leak_no_descriptors_while_their_errors_are_kept(pi5, disabled_gc):
    pi5.cameras["ftir"].acquired, errors, descriptor_counts = True, [], []
    for _ in range(20):
        with pytest.raises(UnscorableError, match="Device or resource busy") as error_info:
            Camera("ftir", pi5.profile)
        errors.append(error_info.value)
        descriptor_counts.append(len(list_descriptor_targets()))
    assert descriptor_counts[-1] <= descriptor_counts[0]


def test_closing_frees_the_buffers_while_frames_and_errors_are_kept(pi5, disabled_gc):
    def count_buffer_descriptors():
        return sum(
            target.endswith("(deleted)") or target == os.devnull for target in list_descriptor_targets()
        )

    def abort_after_stale_frames():
        if next(attempts) == 0:
            raise UnscorableError(Reason.CANCELLED, "cancelled")

    initial_count, attempts = count_buffer_descriptors(), iter(range(3, -1, -1))
    with closing(Camera("ftir", pi5.profile)) as camera:
        frame = read_frame(camera)
        with pytest.raises(UnscorableError) as error_info:
            camera.read_frame(float("inf"), abort_after_stale_frames)
        assert count_buffer_descriptors() > initial_count
    assert count_buffer_descriptors() <= initial_count
    assert error_info.value.__traceback__
    with pytest.raises(RuntimeError, match="released"):
        frame.copy_image()
