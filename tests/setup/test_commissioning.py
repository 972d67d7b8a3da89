"""End-to-end commissioning, from an uncalibrated reader to correct verdicts, through the real picamera2."""

import json
import random
from pathlib import Path

import pytest
from msgspec.structs import replace
from support.daemon import run_daemon
from support.reader import FakeReaderHardware, wait_until
from support.targets import compute_registration_error, render_target

from raspireader_pad.config import load_config
from raspireader_pad.errors import PadError
from raspireader_pad.profile import reference_profile
from raspireader_pad.readers.configuration import get_profile_path, read_profile, write_profile
from raspireader_pad.setup import collection, terminal
from raspireader_pad.setup.doctor import run_checks
from raspireader_pad.simulation import touch

PERSON_COUNT = 8
SPOOF_MATERIAL = "playdoh"


class CommissioningDriver:
    """Runs the commissioning commands on fake hardware."""

    def __init__(self, in_process_cli, hardware, config_file):
        self._cli, self._hardware, self._config_file = in_process_cli, hardware, config_file
        self._config = load_config(config_file)

    def calibrate_geometry(self):
        """Start from a profile with no geometry, whose cameras have small frames to keep the test fast."""
        true_profile, path = self._hardware.profile, get_profile_path(self._config.state_dir)
        write_profile(path, replace(true_profile, views={}, ppi=1900, arrangement="simultaneous"))
        self._hardware.show_frames(**{view: render_target(true_profile, view) for view in true_profile.views})
        self._run_command("geometry", "--arrangement", true_profile.arrangement)
        self._hardware.lift_finger()
        errors = [
            compute_registration_error(true_profile, read_profile(path), view) for view in true_profile.views
        ]
        assert max(errors) < 1

    def collect_captures(self, directory, seed, materials):
        for subject in range(PERSON_COUNT):
            self._hardware.queue_fingers(
                *(touch(seed, subject=subject, material=material) for material in [None, *materials])
            )
        plan_options = ("--fingers", 1, "--impressions", 1, "--materials", ",".join(materials) or "none")
        self._run_command(
            "collect", directory, "--people", PERSON_COUNT, *plan_options, input="\n" * 3 * PERSON_COUNT
        )

    def install_and_verify_model(self, model_directory, client):
        self._run_command("model", "install", model_directory)
        wait_until(lambda: client.status(30).ready)
        for subject in range(2):
            for material, expected in (None, "live"), (SPOOF_MATERIAL, "spoof"):
                self._hardware.queue_fingers(touch(99, subject=subject, material=material))
                result = client.verify(60)
                assert (result.verdict, result.image is not None) == (expected, expected == "live"), result
        results = dict(run_checks(self._config))
        statuses = {results[name].status for name in ("profile", "cameras", "lights", "model", "sockets")}
        assert statuses == {"ok"}

    def _run_command(self, *arguments, **options):
        self._cli(*arguments, "--config", self._config_file, **options)


def test_both_arrangements_are_commissioned_end_to_end(in_process_cli, config_file, tmp_path, monkeypatch):
    monkeypatch.setattr(collection, "secrets", random.Random(0))  # pseudonyms determine the folds
    monkeypatch.setattr(terminal, "UnscorableError", ())  # a rejected capture raises instead of being retried
    monkeypatch.chdir(tmp_path)
    Path("recipe.toml").write_text('members = ["texture"]\n')

    def calibrate_model(data_directory, model_directory, output_directory):
        options = ("--model", model_directory, "--out", output_directory, "--json")
        return json.loads(in_process_cli("calibrate", data_directory, *options).stdout)

    # The daemon runs throughout, and each command leases the cameras from it.
    with (
        FakeReaderHardware(reference_profile(500)) as hardware,
        run_daemon(load_config(config_file), wait_for_model=True) as client,
    ):
        driver = CommissioningDriver(in_process_cli, hardware, config_file)
        driver.calibrate_geometry()
        driver.collect_captures("captures", 11, [SPOOF_MATERIAL])
        in_process_cli("export", "captures", "workstation")
        in_process_cli("train", "workstation", "--out", "trained", "--recipe", "recipe.toml")
        driver.collect_captures("visitors", 12, [])
        assert calibrate_model("visitors", "trained", "calibrated")["apcer"]["count"] == PERSON_COUNT
        for directory in "captures", "workstation", "visitors":
            in_process_cli("erase", directory, "--everyone")
            assert not {".png", ".frame"} & {path.suffix for path in Path(directory).rglob("*")}
        driver.install_and_verify_model("calibrated", client)

    # A second reader, with different optics, reuses the first reader's networks.
    state_directory = Path(load_config(config_file).state_dir)
    state_directory.rename(state_directory.with_name("first"))
    state_directory.mkdir()
    with (
        FakeReaderHardware(reference_profile(520), arrangement="multiplexer") as hardware,
        run_daemon(load_config(config_file), wait_for_model=True) as client,
    ):
        driver = CommissioningDriver(in_process_cli, hardware, config_file)
        driver.calibrate_geometry()
        with pytest.raises(PadError, match="made for another reader"):
            driver.install_and_verify_model("trained", client)
        driver.collect_captures("second", 13, [])
        manifest = calibrate_model("second", "trained", "recalibrated")
        assert "stored spoof scores still apply" in " ".join(manifest["notes"])
        assert manifest["apcer"]["count"] == PERSON_COUNT
        driver.install_and_verify_model("recalibrated", client)
