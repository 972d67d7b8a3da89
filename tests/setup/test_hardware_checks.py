"""`doctor --hardware`, with an operator who follows its prompts on fake hardware."""

import json
from itertools import islice

import pytest
from msgspec.structs import replace
from support.reader import FakeReaderHardware
from support.targets import render_target

from raspireader_pad.config import load_config
from raspireader_pad.errors import PadError
from raspireader_pad.readers.configuration import get_profile_path, write_profile
from raspireader_pad.setup import hardware_checks, hardware_report
from raspireader_pad.setup.hardware_checks import HardwareChecks
from raspireader_pad.simulation import touch


def show_target(hardware):
    hardware.show_frames(**{view: render_target(hardware.profile, view) for view in hardware.profile.views})


def test_working_reader_passes_and_the_report_has_no_pixels(
    config_file, model_dir, stubbed_library_check, tmp_path, monkeypatch
):
    monkeypatch.setattr(hardware_checks, "SMUDGE_TIMEOUT_S", 0.3)
    config, report_path = (
        load_config(config_file, model=str(model_dir), allow_simulated=True),
        tmp_path / "r.json",
    )

    def follow_instruction(instruction):
        hardware.lift_finger()
        if "target" in instruction:
            show_target(hardware)
        elif "dry finger" in instruction or "spoof" in instruction:
            hardware.place_finger(
                touch(99, subject=1, material="playdoh" if "spoof" in instruction else None)
            )
        return "damp" not in instruction and "dark-skinned" not in instruction

    with FakeReaderHardware(board="pi5", frame_rate=30) as hardware:
        write_profile(profile_path := get_profile_path(config.state_dir), hardware.profile)
        profile_bytes = profile_path.read_bytes()
        results = dict(hardware_report.run_hardware_checks(config, follow_instruction, report_path))
        assert not hardware.lights_on
    for name in "gpio", "switching", "leds", "exposure", "focus", "target", "dry-finger", "smudge", "spoof":
        assert results[name].status == "ok", (name, results[name])
    assert results["frames"].status in {"ok", "warn"}  # the frame rate depends on the machine's load
    assert (results["wet-finger"].status, results["matcher"].status) == ("skip", "skip")
    assert "pinctrl-rp1" in results["gpio"].detail
    report = json.loads(report_path.read_text())
    assert report["complete"] and [check["check"] for check in report["checks"]] == list(results)
    assert "AnalogueGain" in report["control_limits"]["ftir"]
    assert report_path.stat().st_size < 15_000  # less than any image of a print
    assert list(tmp_path.iterdir()) == [report_path] and profile_path.read_bytes() == profile_bytes


def test_wrong_light_pins_are_detected_from_the_frames(config_file):
    with FakeReaderHardware(views=("ftir",), frame_rate=40) as hardware:
        profile = replace(hardware.profile, light_pins=(5,))
        results = dict(
            islice(HardwareChecks(load_config(config_file), profile, lambda _: True).run_checks(), 4)
        )
    assert (results["gpio"].status, results["leds"].status) == ("ok", "fail")
    assert "light_pins" in results["leds"].remedy


def test_command_on_a_blank_reader_skips_prompts_without_input(
    in_process_cli, config_file, monkeypatch, tmp_path
):
    monkeypatch.setattr(hardware_report, "run_checks", lambda config: ())
    monkeypatch.chdir(tmp_path)
    with FakeReaderHardware(views=("ftir",)):
        result = in_process_cli("doctor", "--hardware", "--json", "--config", config_file)
    statuses = {check["check"]: check["status"] for check in map(json.loads, result.stdout.splitlines())}
    assert (statuses["gpio"], statuses["target"], statuses["dry-finger"]) == ("ok", "skip", "skip")
    assert not get_profile_path(load_config(config_file).state_dir).exists()
    [report_path] = tmp_path.iterdir()
    for options, message in (
        (("--hardware", "--report", report_path), "already exists"),
        (("--report", "new.json"), "requires --hardware"),
        (("--hardware", "--reader", "simulated"), "requires the real cameras"),
    ):
        with pytest.raises(PadError, match=message):
            in_process_cli("doctor", "--config", config_file, *options)
