"""Changes to the profile and cameras while the daemon runs, through the real picamera2."""

import dataclasses
from pathlib import Path

import pytest
from msgspec.structs import replace
from support.daemon import run_daemon
from support.reader import FakeReaderHardware, wait_until

from raspireader_pad.config import load_config
from raspireader_pad.errors import ModelError, PadError
from raspireader_pad.readers.configuration import get_profile_path, write_profile
from raspireader_pad.scoring.model import Model
from raspireader_pad.service.camera_lock import lease_cameras
from raspireader_pad.service.model_validation import validate_model
from raspireader_pad.setup.doctor import run_checks


def replace_ftir_settings(profile, **changes):
    return replace(profile, cameras=profile.cameras | {"ftir": replace(profile.cameras["ftir"], **changes)})


@pytest.fixture
def hardware(config_file, model_dir, stubbed_library_check):
    """Fake hardware, and a running daemon whose model matches its profile and has an acceptable APCER."""
    with FakeReaderHardware() as hardware:
        profile = hardware.profile
        views = {
            view: replace(geometry, framing=profile.cameras[view].framing)
            for view, geometry in profile.views.items()
        }
        hardware.profile = replace(profile, views=views)
        model, directory = Model.read(model_dir), config_file.parent / "model"
        manifest = replace(
            model.manifest, profile=hardware.profile, apcer=replace(model.manifest.apcer, value=0.0)
        )
        dataclasses.replace(model, manifest=manifest).write(directory)
        hardware.config = load_config(config_file, model=str(directory), allow_simulated=True)
        hardware.profile_file = get_profile_path(hardware.config.state_dir)
        write_profile(hardware.profile_file, hardware.profile)
        with run_daemon(hardware.config) as hardware.client:
            yield hardware


def test_reload_reports_each_invalid_profile(hardware, in_process_cli, config_file):
    def reload_expecting_error(expected_message):
        """Return the daemon's `blocked_by` after the failed reload."""
        with pytest.raises(PadError, match=expected_message):
            in_process_cli("reload", "--config", config_file)
        return hardware.client.status().blocked_by

    write_profile(hardware.profile_file, replace_ftir_settings(hardware.profile, flip="both"))
    assert reload_expecting_error("measure it again") is None
    write_profile(hardware.profile_file, replace_ftir_settings(hardware.profile, exposure_us=40_000))
    assert reload_expecting_error("must be recalibrated.*exposure_us 10000") is None
    processing = replace(hardware.profile.processing, denoise=not hardware.profile.processing.denoise)
    write_profile(hardware.profile_file, replace(hardware.profile, processing=processing))
    assert reload_expecting_error("must be trained again.*processing.denoise") is None
    hardware.profile_file.unlink()
    assert reload_expecting_error("no profile") is None
    write_profile(hardware.profile_file, replace_ftir_settings(hardware.profile, id="/unknown"))
    assert reload_expecting_error("reloaded, but .* ftir camera is missing") == "reader"
    equivalent_profile = replace_ftir_settings(hardware.profile, exposure_us=5200, gain=2.0)
    write_profile(hardware.profile_file, equivalent_profile)
    in_process_cli("reload", "--config", config_file)
    assert hardware.client.status().ready


def test_lighting_change_is_a_fault_unless_accept_model_is_set(hardware):
    with lease_cameras(hardware.config):
        write_profile(hardware.profile_file, replace_ftir_settings(hardware.profile, colour_gains=(1.5, 2.0)))
    wait_until(lambda: hardware.client.status().blocked_by == "reader")
    result = hardware.client.verify()
    assert (result.reason, "must be recalibrated" in result.detail) == ("wrong_input", True)
    model = Model.read(Path(hardware.config.model))
    with pytest.raises(ModelError, match=model.digest):
        validate_model(hardware.config, model.manifest, model.digest)
    validate_model(replace(hardware.config, accept_model=model.digest), model.manifest, model.digest)


def test_unplugged_camera_fails_doctor_and_collect(hardware, in_process_cli, config_file, tmp_path):
    hardware.cameras["ftir"].unplugged = True
    wait_until(lambda: not hardware.client.status().ready)
    results = dict(run_checks(hardware.config))
    assert "ftir camera" in results["cameras"].detail and "cables" in results["cameras"].remedy
    assert "restart" not in results["sockets"].remedy
    with pytest.raises(PadError, match="ftir camera is missing"):
        in_process_cli("collect", tmp_path / "people", "--config", config_file, input="\n")
    assert not (tmp_path / "people").exists()
    hardware.cameras["ftir"].unplugged = False
    wait_until(lambda: hardware.client.status().ready)


def test_invalid_profile_skips_the_model_check(hardware):
    hardware.profile_file.write_text(
        hardware.profile_file.read_text().replace('flip = "none"', 'flip = "nne"')
    )
    results = dict(run_checks(hardware.config))
    assert (results["profile"].status, results["model"].status) == ("fail", "skip")
