"""The lights and the GPIO multiplexer, through the real gpiod."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
from support.fake_gpio import install_gpio
from support.reader import MULTIPLEXER_PINS, FakeReaderHardware

from raspireader_pad.errors import UnscorableError
from raspireader_pad.profile import Profile
from raspireader_pad.readers.camera import CameraGroup
from raspireader_pad.readers.lights import Lights

PINS = (16, 20, 21)
CLAIM_SCRIPT = """
import pathlib, sys
from support.fake_gpio import attach_gpio
from raspireader_pad.readers.gpio import OutputLines
with attach_gpio(pathlib.Path(sys.argv[1])):
    for _ in sys.stdin:
        try:
            OutputLines((20,)).set_levels([1])
            print("claimed", flush=True)
        except OSError as error:
            print(error, flush=True)
"""


@pytest.mark.parametrize("board", ["pi4", "pi5"])
def test_lights_use_the_header_chip_and_are_off_after_close(board):
    with install_gpio(board) as gpio:
        lights = Lights(PINS)
        for action, level in (
            (lights.turn_on, 1),
            (lights.turn_off, 0),
            (lights.turn_on, 1),
            (lights.close, 0),
        ):
            action()
            assert gpio.get_levels(PINS) == (level,) * 3


def test_another_process_can_claim_the_pins_only_after_close():
    with (
        install_gpio("pi5") as gpio,
        subprocess.Popen(
            [sys.executable, "-c", CLAIM_SCRIPT, gpio.directory],
            cwd=Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process,
    ):

        def claim_in_other_process():
            print(file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        with closing(Lights(PINS)) as lights:
            lights.turn_on()
            assert claim_in_other_process() == "pin 20 is in use by raspireader-pad"
        assert claim_in_other_process() == "claimed"


def test_missing_header_chip_is_named_and_no_other_chip_is_driven():
    with install_gpio("pi5") as gpio:
        (gpio.directory / "gpiochip15").unlink()
        with pytest.raises(UnscorableError, match=r"label pinctrl-rp1 .*found gpiochip11 \(gpio-brcmstb"):
            Lights(PINS).turn_on()
        Lights(()).turn_on()  # a reader with permanent lighting needs no chip


def test_multiplexer_pins_are_exclusive_until_the_cameras_close():
    with (
        FakeReaderHardware(arrangement="gpio-multiplexer") as hardware,
        closing(CameraGroup(hardware.profile)) as cameras,
    ):
        with closing(Lights((17,))) as other_lights:
            other_lights.turn_on()
            with pytest.raises(UnscorableError, match=r"multiplexer cannot be switched.*pin 17 is in use"):
                cameras.open_camera("ftir")
        cameras.open_camera("ftir")
        assert hardware.gpio.get_levels(MULTIPLEXER_PINS) == (0, 1, 0)
        cameras.close()
        with closing(Lights(MULTIPLEXER_PINS)) as other_lights:
            other_lights.turn_on()


@pytest.mark.parametrize(
    ("changes", "ftir_levels", "message"),
    [
        ({"arrangement": "simultaneous"}, [0, 1, 0], 'requires arrangement "multiplexer"'),
        ({"multiplexer_pins": [4, 17, 16]}, [0, 1, 0], "shares one with light_pins"),
        ({"multiplexer_pins": [4, 17, 17]}, [0, 1, 0], "duplicate pins"),
        ({}, [0, 1], "one level for each"),
        ({}, [0, 0, 1], "different multiplexer_levels"),
        ({}, [0, 2, 0], "multiplexer_levels"),
    ],
)
def test_invalid_multiplexer_settings_are_rejected(changes, ftir_levels, message):
    cameras = {
        "direct": {"id": "/camera", "multiplexer_levels": [0, 0, 1]},
        "ftir": {"id": "/camera", "multiplexer_levels": ftir_levels},
    }
    table = {"name": "test", "ppi": 500, "platen_size": [290, 267], "views": {}, "cameras": cameras}
    with pytest.raises(msgspec.ValidationError, match=message):
        msgspec.convert(
            table | {"arrangement": "multiplexer", "multiplexer_pins": [4, 17, 18]} | changes, Profile
        )
