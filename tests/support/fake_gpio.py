"""Fake GPIO chips under the real gpiod package, whose C extension they replace.

A chip is a file that contains its label. A claim is a lock on a file, so it excludes other processes.
As on a Raspberry Pi kernel, a released line keeps its level.
"""

import errno
import fcntl
import os
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from gpiod import _ext

from raspireader_pad.readers import gpio

# Labels by chip number. A current Pi 5 kernel has neither chip 0 nor chip 4.
_CHIP_LABELS = {
    "pi4": {0: "pinctrl-bcm2711", 1: "raspberrypi-exp-gpio"},
    "pi5": {11: "gpio-brcmstb@107d517c00", 12: "gpio-brcmstb@107d508500", 15: "pinctrl-rp1"},
}


class _LineConfig(dict):
    def add_line_settings(self, offsets, settings):
        self.update(dict.fromkeys(offsets, settings))


class _LineRequest:
    def __init__(self, chip, config, consumer):
        self._chip, self.chip_name, self.offsets = chip, chip.file.name, list(config)
        self._outputs = {offset for offset in config if config[offset].direction == _ext.DIRECTION_OUTPUT}
        with ExitStack() as stack:
            for offset in config:
                file = stack.enter_context(chip.lock_line(offset))
                Path(file.name).write_text(consumer)
            self.release = stack.pop_all().close
        for offset in self._outputs:
            chip.levels[chip.label, offset] = int(config[offset].output_value == _ext.VALUE_ACTIVE)

    def set_values(self, values):
        if not values.keys() <= self._outputs:
            raise OSError(errno.EPERM, os.strerror(errno.EPERM))
        levels = {
            (self._chip.label, key): int(value.value == _ext.VALUE_ACTIVE) for key, value in values.items()
        }
        self._chip.levels.update(levels)


class _Chip:
    def __init__(self, path, levels):
        self.file, self.levels = Path(path), levels
        self.label = self.file.read_text()

    def close(self):
        pass

    def get_info(self):
        return SimpleNamespace(name=self.file.name, label=self.label, num_lines=54)

    def get_line_name(self, offset):
        return f"GPIO{offset}"

    def get_line_info(self, offset, watch):
        try:
            self.lock_line(offset).close()
        except OSError:
            return SimpleNamespace(offset=offset, used=True, consumer=self._get_line_path(offset).read_text())
        return SimpleNamespace(offset=offset, used=False, consumer="")

    def request_lines(self, config, consumer, event_buffer_size):
        return _LineRequest(self, config, consumer)

    def lock_line(self, offset):
        file = self._get_line_path(offset).open("a")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY)) from None
        return file

    def _get_line_path(self, offset):
        return self.file.with_name(f"line-{self.file.name}-{offset}")


@contextmanager
def attach_gpio(directory):
    """Use the chips in `directory`, which another process may have created."""
    levels = {}

    def get_levels(pins):
        """Return the levels that this process has set on the header's chip."""
        header_levels = {pin: level for (label, pin), level in levels.copy().items() if "pinctrl" in label}
        return tuple(header_levels.get(pin, 0) for pin in pins)

    replacements = {
        "Chip": lambda path: _Chip(path, levels),
        "LineConfig": _LineConfig,
        "LineSettings": SimpleNamespace,
    }
    with mock.patch.multiple(_ext, **replacements), mock.patch.object(gpio, "DEVICE_DIRECTORY", directory):
        yield SimpleNamespace(directory=directory, get_levels=get_levels)


@contextmanager
def install_gpio(board):
    with tempfile.TemporaryDirectory(prefix="gpio-") as directory:
        for number, label in _CHIP_LABELS[board].items():
            Path(directory, f"gpiochip{number}").write_text(label)
        with attach_gpio(Path(directory)) as fake_gpio:
            yield fake_gpio
