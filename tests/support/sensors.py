"""Raspberry Pi's camera modules, as `rpicam-hello --list-cameras` lists them, and their libcamera ids."""

from dataclasses import dataclass, replace
from typing import NamedTuple


class Mode(NamedTuple):
    size: tuple[int, int]
    bit_depth: int
    fps: float
    crop: tuple[int, int, int, int]


@dataclass(frozen=True)
class Sensor:
    model: str
    address: str
    gain_limits: tuple[float, float]
    min_exposure_us: int
    modes: tuple[Mode, ...]  # the last is the native one
    default_index: int  # of the mode that a new profile must select
    has_focus_motor: bool = False
    is_monochrome: bool = False

    @property
    def default_mode(self):
        return self.modes[self.default_index]


_OV5647_MODES = (
    Mode((640, 480), 10, 58.92, (16, 0, 2560, 1920)),
    Mode((1296, 972), 10, 43.25, (0, 0, 2592, 1944)),
    Mode((1920, 1080), 10, 30.62, (348, 434, 1928, 1080)),
    Mode((2592, 1944), 10, 15.63, (0, 0, 2592, 1944)),
)
_IMX219_MODES = tuple(
    Mode(size, bit_depth, fps, crop)
    for bit_depth in (8, 10)
    for size, fps, crop in (
        ((640, 480), 206.65, (1000, 752, 1280, 960)),
        ((1640, 1232), 41.85, (0, 0, 3280, 2464)),
        ((1920, 1080), 47.57, (680, 692, 1920, 1080)),
        ((3280, 2464), 21.19, (0, 0, 3280, 2464)),
    )
)
_IMX477_MODES = (
    Mode((1332, 990), 10, 120.05, (696, 528, 2664, 1980)),
    Mode((2028, 1080), 12, 50.03, (0, 440, 4056, 2160)),
    Mode((2028, 1520), 12, 40.01, (0, 0, 4056, 3040)),
    Mode((4056, 3040), 12, 10.0, (0, 0, 4056, 3040)),
)
_IMX708_MODES = (
    Mode((1536, 864), 10, 120.13, (768, 432, 3072, 1728)),
    Mode((2304, 1296), 10, 56.03, (0, 0, 4608, 2592)),
    Mode((4608, 2592), 10, 14.35, (0, 0, 4608, 2592)),
)
_IMX296 = Sensor("imx296", "1a", (1.0, 251.19), 29, (Mode((1456, 1088), 10, 60.38, (0, 0, 1456, 1088)),), 0)

SENSORS = {
    "ov5647": Sensor("ov5647", "36", (1.0, 63.9), 130, _OV5647_MODES, 1),
    "imx219": Sensor("imx219", "10", (1.0, 10.67), 75, _IMX219_MODES, 5),
    "imx477": Sensor("imx477", "1a", (1.0, 22.26), 114, _IMX477_MODES, 2),
    "imx708": Sensor("imx708", "1a", (1.1228070259, 16.0), 26, _IMX708_MODES, 1, has_focus_motor=True),
    "imx296": _IMX296,
    "imx296_mono": replace(_IMX296, is_monochrome=True),
}


def build_camera_id(board, index, sensor, is_multiplexed):
    """The ids descend with `index`, because picamera2 orders cameras that way."""
    bus_index = 0 if is_multiplexed else index
    bus = {
        "pi4": f"/base/soc/i2c0mux/i2c@{1 - bus_index}",
        "pi5": f"/base/axi/pcie@1000120000/rp1/i2c@{88000 - 8000 * bus_index}",
    }[board]
    port = f"/pca@70/i2c@{2 - 2 * index}" if is_multiplexed else ""
    return f"{bus}{port}/{sensor.model}@{sensor.address}"
