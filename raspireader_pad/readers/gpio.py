"""Output pins of the 40-pin header, through libgpiod."""

import errno
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from raspireader_pad.errors import UnscorableError
from raspireader_pad.verdict import Reason

DEVICE_DIRECTORY = Path("/dev")
# Pi 5, Pi 4 and earlier boards. A chip's number depends on the kernel version, and its label does not.
_HEADER_CHIP_LABELS = ("pinctrl-rp1", "pinctrl-bcm2711", "pinctrl-bcm2835")
_CONSUMER = "raspireader-pad"


def find_header_chip() -> tuple[Path, str]:
    """Return the path and label of the GPIO chip whose line offsets are BCM numbers, or raise `OSError`."""
    gpiod, rejected_chips = _import_gpiod(), []
    for path in sorted(DEVICE_DIRECTORY.glob("gpiochip*")):
        try:
            with gpiod.Chip(str(path)) as chip:
                label = chip.get_info().label
        except OSError as error:
            rejected_chips.append(f"{path.name} ({error.strerror})")
            continue
        if label in _HEADER_CHIP_LABELS:
            return path, label
        rejected_chips.append(f"{path.name} ({label})")
    raise OSError(
        f"no GPIO chip has the label {' or '.join(_HEADER_CHIP_LABELS)};"
        f" found {', '.join(rejected_chips) or 'none'}"
    )


class OutputLines:
    """Pins that this process claims exclusively, from the first `set_levels` until `release`."""

    def __init__(self, pins: tuple[int, ...]) -> None:
        self._pins = pins
        self._request: Any = None

    @property
    def is_claimed(self) -> bool:
        return self._request is not None

    def set_levels(self, levels: Sequence[int]) -> None:
        """Drive each pin low (0) or high (1), or raise `OSError`."""
        if not self._pins:
            return
        line = _import_gpiod().line
        values = {
            pin: line.Value.ACTIVE if level else line.Value.INACTIVE
            for pin, level in zip(self._pins, levels, strict=True)
        }
        if self._request is None:
            self._request = _request_lines(values)
        else:
            self._request.set_values(values)

    def release(self) -> None:
        request, self._request = self._request, None
        if request is not None:
            request.release()


class Multiplexer:
    """A camera multiplexer that is switched by GPIO alone. Without `pins`, it does nothing."""

    def __init__(self, pins: tuple[int, ...]) -> None:
        self._pins = pins
        self._lines = OutputLines(pins)

    def select_port(self, levels: Sequence[int]) -> None:
        """The camera must be closed: the driver programs the selected sensor when its stream starts."""
        try:
            self._lines.set_levels(levels)
        except OSError as error:
            raise UnscorableError(
                Reason.CAMERA_LOST,
                f"the multiplexer cannot be switched (multiplexer_pins {list(self._pins)}): {error}",
            ) from error

    def close(self) -> None:
        self._lines.release()


def _request_lines(values: dict[int, Any]) -> Any:
    gpiod = _import_gpiod()
    config = {
        pin: gpiod.LineSettings(direction=gpiod.line.Direction.OUTPUT, output_value=value)
        for pin, value in values.items()
    }
    with gpiod.Chip(str(find_header_chip()[0])) as chip:
        try:
            return chip.request_lines(config, consumer=_CONSUMER)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            lines = [chip.get_line_info(pin) for pin in values]
            owners = [
                f"pin {line.offset} is in use by {line.consumer or 'the kernel'}"
                for line in lines
                if line.used
            ]
            raise OSError(", ".join(owners) or error.strerror) from None


def _import_gpiod() -> ModuleType:
    try:
        import gpiod.line
    except ImportError as error:
        raise OSError(f"gpiod 2 cannot be imported ({error}); install python3-libgpiod with apt") from error
    return gpiod
