"""A subset of the sensors, boards and arrangements. tools/checks/hardware_matrix.py runs them all."""

import pytest
from support.commissioning import commission_reader
from support.reader import FakeReaderHardware
from support.sensors import SENSORS

from raspireader_pad.readers.camera_reader import CameraReader
from raspireader_pad.setup.default_profile import detect_profile


@pytest.mark.parametrize(
    ("sensor", "board", "arrangement"),
    [
        ("ov5647", "pi4", "gpio-multiplexer"),
        ("imx708", "pi5", "simultaneous"),
        ("imx219", "pi5", "multiplexer"),
    ],
)
def test_blank_reader_is_commissioned_and_serves(model_dir, sensor, board, arrangement):
    commission_reader(model_dir, sensor, board, arrangement, all_steps=False)


@pytest.mark.parametrize(
    ("sensors", "board"), [(("imx477", "imx296"), "pi5"), (("imx708", "imx296_mono"), "pi4")]
)
def test_detected_profile_streams_from_mixed_sensors(sensors, board):
    with FakeReaderHardware(sensor=sensors, board=board) as hardware:
        profile = detect_profile()
        for sensor, camera in zip(sensors, profile.cameras.values(), strict=True):
            assert (camera.sensor_size, camera.bit_depth) == SENSORS[sensor].default_mode[:2]
            assert camera.gain == pytest.approx(SENSORS[sensor].gain_limits[0], abs=0.001)
        with CameraReader(profile) as reader:
            assert reader.last_error is None
        assert [camera.enabled_stages for camera in hardware.cameras.values()] == [[], []]
