"""The path from a blank reader to a serving daemon, for any sensor, board and arrangement."""

import tempfile
from pathlib import Path

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from raspireader_pad.cli import build_app
from raspireader_pad.config import load_config
from raspireader_pad.profile import NO_PROCESSING
from raspireader_pad.readers.configuration import get_profile_path, read_profile, write_profile
from raspireader_pad.setup.default_profile import apply_wiring, detect_profile, get_wiring
from raspireader_pad.setup.image_quality import measure_frame
from raspireader_pad.setup.session import open_camera_session
from raspireader_pad.simulation import touch
from support.daemon import run_daemon
from support.fake_libcamera import SHARPEST_LENS_POSITION
from support.reader import FakeReaderHardware, wait_until
from support.sensors import SENSORS
from support.targets import compute_registration_error, render_target


def write_config(directory):
    """Create an empty state directory and a configuration that allows a simulated model."""
    Path(directory, "state").mkdir()
    path = Path(directory, "config.toml")
    path.write_text(
        f'state_dir = "{directory}/state"\nallow_simulated = true\n'
        f'endpoint = "ipc://{directory}/request"\nevents = "ipc://{directory}/events"\n'
    )
    return path


def run_command(*arguments, input=None):
    argv = list(map(str, arguments))
    result = CliRunner().invoke(build_app(argv), argv, input=input, catch_exceptions=False)
    assert result.exit_code == 0, result.output


def commission_reader(model_dir, sensor, board, arrangement, *, all_steps):
    """Set up fake hardware, and assert right verdicts from `model_dir`, a simulated model for 500 ppi.

    `all_steps` adds the slow ones: geometry at the sensor's own frame size, exposure and collection.
    """
    with (
        tempfile.TemporaryDirectory(prefix="pad-") as directory,
        FakeReaderHardware(sensor=sensor, board=board, arrangement=arrangement) as hardware,
        run_daemon(
            config := load_config(config_file := write_config(directory)), wait_for_model=True
        ) as client,
    ):
        true_profile, path = hardware.profile, get_profile_path(config.state_dir)
        hardware.show_frames(**{view: render_target(true_profile, view) for view in true_profile.views})
        if all_steps:
            # The other arrangements are inferred.
            options = ["--arrangement", arrangement] if arrangement == "gpio-multiplexer" else []
            run_command("geometry", "--config", config_file, *options)
            profile = read_profile(path)
        else:
            profile = detect_profile()
            profile = apply_wiring(profile, arrangement) if arrangement == "gpio-multiplexer" else profile
        assert (get_wiring(profile), profile.processing) == (arrangement, NO_PROCESSING)
        expected_mode = SENSORS[sensor].default_mode
        for camera in profile.cameras.values():
            assert (camera.sensor_size, camera.bit_depth) == (expected_mode.size, expected_mode.bit_depth)

        # The model's frame size and brightness.
        cameras = {
            view: replace(camera, size=expected.size, exposure_us=expected.exposure_us)
            for view, camera in profile.cameras.items()
            for expected in [true_profile.cameras[view]]
        }
        write_profile(path, replace(profile, cameras=cameras))
        run_command("geometry", "--config", config_file)
        profile = read_profile(path)
        for view, camera in profile.cameras.items():
            assert compute_registration_error(true_profile, profile, view) < 1
            if SENSORS[sensor].has_focus_motor:
                assert camera.lens_position == pytest.approx(SHARPEST_LENS_POSITION, abs=0.3)
        if all_steps:
            _expose_and_collect(hardware, config_file)
            write_profile(path, profile)

        hardware.lift_finger()
        run_command("model", "install", model_dir, "--config", config_file)
        wait_until(lambda: client.status(30).ready)
        for material, expected_verdict in (None, "live"), ("playdoh", "spoof"):
            hardware.queue_fingers(touch(99, subject=1, material=material))
            result = client.verify(60)
            assert result.verdict == expected_verdict, result
        assert [camera.enabled_stages for camera in hardware.cameras.values()] == [[], []]


def _expose_and_collect(hardware, config_file):
    hardware.place_finger(touch(11, subject=0))
    with open_camera_session(load_config(config_file)) as session:
        session.adjust_exposure()
        assert {measure_frame(frame).exposure for frame in session.get_preview_frames().values()} == {"good"}
    hardware.lift_finger()
    hardware.queue_fingers(touch(11, subject=0), touch(11, subject=0, material="playdoh"))
    directory = config_file.with_name("captures")
    plan_options = ("--people", 1, "--fingers", 1, "--impressions", 1, "--materials", "playdoh")
    run_command("collect", directory, "--config", config_file, *plan_options, input="\n" * 3)
    assert len(list(directory.rglob("ftir.png"))) == 2
