"""Automatic exposure and focus, and changes of wiring and processing, through a camera session."""

import numpy as np
import pytest
from msgspec.structs import replace
from support.reader import FakeReaderHardware
from support.targets import render_target

from raspireader_pad.config import load_config
from raspireader_pad.errors import ConfigError, DataError
from raspireader_pad.profile import NO_PROCESSING, Processing
from raspireader_pad.readers.camera_reader import require_geometry
from raspireader_pad.readers.configuration import get_profile_path, read_profile, write_profile
from raspireader_pad.setup.camera_adjustment import find_exposure, find_lens_position, open_camera_probe
from raspireader_pad.setup.collection import open_collection
from raspireader_pad.setup.collection_plan import CollectionPlan
from raspireader_pad.setup.default_profile import apply_wiring
from raspireader_pad.setup.geometry import measure_geometry, require_distinct_views
from raspireader_pad.setup.image_quality import measure_frame
from raspireader_pad.setup.session import open_camera_session
from raspireader_pad.simulation import simulate, touch


@pytest.fixture
def hardware():
    with FakeReaderHardware(sensor="imx708", board="pi5", views=("ftir",), frame_rate=50) as hardware:
        yield hardware


@pytest.mark.parametrize(("light_level", "initial_exposure_us"), [(1, 19_000), (0.2, 100)])
def test_exposure_is_found_and_gain_rises_only_in_dim_light(hardware, light_level, initial_exposure_us):
    frame = hardware.render_frames(touch(7, subject=1))["ftir"]
    hardware.show_frames(ftir=(frame * light_level).astype(np.uint8))
    initial = replace(hardware.profile.cameras["ftir"], exposure_us=initial_exposure_us)
    with open_camera_probe(replace(hardware.profile, cameras={"ftir": initial})) as probe:
        settings = find_exposure(probe, "ftir")
        metrics = measure_frame(probe.capture_frame("ftir", settings))
    assert (metrics.exposure, metrics.brightness) == ("good", pytest.approx(0.7, abs=0.06))
    assert (settings.gain > 1.123, settings.exposure_us <= 19_500) == (light_level < 1, True)


def test_failed_adjustment_keeps_the_profile_and_the_session(hardware, config_file):
    config = load_config(config_file)
    path = get_profile_path(config.state_dir)
    write_profile(path, replace(hardware.profile, processing=Processing()))
    with open_camera_session(config, disable_processing=True) as session:
        with pytest.raises(DataError, match="rest a finger"):
            session.adjust_exposure()
        assert session.get_preview_frames().keys() == {"ftir"}
    assert read_profile(path) == replace(hardware.profile, processing=NO_PROCESSING)


def test_focus_sweep_rejects_a_blank_scene(hardware):
    hardware.cameras["ftir"].source = np.full((8, 8), 128, np.uint8)
    with open_camera_probe(hardware.profile) as probe, pytest.raises(DataError, match="equally blurred"):
        find_lens_position(probe, "ftir")


def test_new_lens_position_invalidates_the_geometry(hardware):
    camera = hardware.profile.cameras["ftir"]
    views = {"ftir": replace(hardware.profile.views["ftir"], framing=camera.framing)}
    with pytest.raises(ConfigError, match=r"lens_position 8\.25, and it now has .*lens_position 6"):
        require_geometry(
            replace(hardware.profile, views=views, cameras={"ftir": replace(camera, lens_position=6)})
        )


def test_gpio_multiplexer_keeps_the_ftir_settings_and_must_switch(hardware):
    profile = apply_wiring(hardware.profile, "gpio-multiplexer")
    assert replace(profile.cameras["ftir"], multiplexer_levels=()) == hardware.profile.cameras["ftir"]
    assert profile.views == hardware.profile.views
    frames = dict.fromkeys(profile.cameras, render_target(profile, "ftir"))
    with pytest.raises(DataError, match="does not switch"):
        require_distinct_views(profile, measure_geometry(frames, profile.platen_size))
    with pytest.raises(ConfigError, match="needs 2 cameras"):
        apply_wiring(profile, "simultaneous")


def test_gpio_multiplexer_is_refused_for_two_listed_cameras():
    with FakeReaderHardware() as hardware, pytest.raises(ConfigError, match="the system lists 2"):
        apply_wiring(hardware.profile, "gpio-multiplexer")


def test_collection_takes_one_processing(hardware, tmp_path):
    with open_collection(tmp_path / "captures", CollectionPlan()) as collection:
        person = collection.add_person()
        first_step, second_step = collection.list_remaining_steps(person)[:2]
        collection.add_capture(person, first_step, simulate(1, subject=1, profile=hardware.profile))
    processed = simulate(2, subject=1, profile=replace(hardware.profile, processing=Processing()))
    with (
        open_collection(tmp_path / "captures") as collection,
        pytest.raises(DataError, match=r"expected \[\]"),
    ):
        collection.add_capture(person, second_step, processed)
