"""The `doctor` check runner and the system checks.

This module imports no imaging library, so that it can report one that is broken.
"""

import os
import platform
import shutil
import stat
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from raspireader_pad.config import Config
from raspireader_pad.errors import PadError
from raspireader_pad.readers.configuration import is_camera_reader
from raspireader_pad.setup.check_result import CheckResult as CheckResult
from raspireader_pad.setup.platform_checks import check_processing, check_swap

_CORE_LIBRARIES = ("numpy", "cv2", "onnxruntime", "zmq")
_CAMERA_LIBRARIES = ("picamera2", "gpiod")
_IMPORT_SCRIPT = """
import importlib, sys
import raspireader_pad
for name in sys.argv[1:]:
    print(name, end=" ", flush=True)
    print(getattr(importlib.import_module(name), "__version__", ""), flush=True)
"""
_DEVICE_GROUPS = {"media*": "video", "video*": "video", "dma_heap/*": "video", "gpiochip*": "gpio"}
_MIN_FREE_MB, _RECOMMENDED_FREE_MB = 100, 2000
_WARNING_TEMPERATURE_C, _THROTTLE_TEMPERATURE_C = 70, 80

_READER_CHECK_NAMES = ("profile", "cameras", "lights", "model", "sockets", "speed")
_LIBRARY_REMEDY = (
    "install python3-picamera2 and python3-libgpiod with apt, create the virtual environment with "
    "--system-site-packages, and keep numpy at the system's version"
)
_EXCEPTION_REMEDIES = {
    "profile": "follow that advice, or correct profile.toml; deleting it loses the geometry and exposures",
    "cameras": "with the power off, reseat the ribbon cables; `rpicam-hello --list-cameras` must list each",
    "lights": "install python3-libgpiod, check light_pins in the profile, and stop programs that use them",
    "model": "train or calibrate, sign if model_keys is set, then run `raspireader-pad model install`",
    "sockets": "correct endpoint, events and their keys in the configuration; reading server_key needs sudo",
}


SKIPPED_FOR_LIBRARIES = CheckResult("skip", "fix the libraries check first")


def run_checks(config: Config, system_root: Path = Path("/")) -> Iterator[tuple[str, CheckResult]]:
    """Yield each check's name and result, in the order in which failures should be fixed.

    `system_root` contains dev, proc and sys. No check interrupts a running daemon.
    """
    uses_cameras, state_dir = is_camera_reader(config.reader), Path(config.state_dir)
    libraries = _CORE_LIBRARIES + (_CAMERA_LIBRARIES if uses_cameras else ())
    yield _run_check("os", lambda: check_operating_system(system_root))
    yield _run_check("libraries", lambda: check_libraries(libraries))
    yield _run_check(
        "permissions", lambda: check_permissions(system_root, state_dir, uses_cameras=uses_cameras)
    )
    yield _run_check("disk", lambda: check_disk_space(state_dir))
    yield _run_check("swap", lambda: check_swap(system_root))
    yield _run_check("temperature", lambda: check_temperature_and_voltage(system_root))
    try:
        from raspireader_pad.setup.reader_checks import ReaderChecks
    except ImportError:
        yield from ((name, SKIPPED_FOR_LIBRARIES) for name in _READER_CHECK_NAMES)
    else:
        checks = ReaderChecks(config)
        yield from (_run_check(name, getattr(checks, f"check_{name}")) for name in _READER_CHECK_NAMES)
    yield _run_check("processing", lambda: check_processing(config))


def _run_check(name: str, check: Callable[[], CheckResult]) -> tuple[str, CheckResult]:
    try:
        return name, check()
    except PermissionError as error:
        return name, CheckResult("fail", str(error), "use sudo")
    except (PadError, OSError) as error:
        remedy = _EXCEPTION_REMEDIES.get(name, "fix that error, and run doctor again")
        return name, CheckResult("fail", str(error), remedy)


def check_operating_system(system_root: Path) -> CheckResult:
    board_file = system_root / "proc/device-tree/model"
    board_name = board_file.read_text().strip("\0\n") if board_file.exists() else "not a Raspberry Pi"
    detail = f"{board_name}, {platform.system()} on {platform.machine()}, Python {platform.python_version()}"
    if sys.maxsize < 2**32:
        remedy = "install the 64-bit Raspberry Pi OS, which ONNX Runtime requires"
        return CheckResult("fail", f"{detail}, 32-bit", remedy)
    return CheckResult("ok", detail)


def check_libraries(module_names: tuple[str, ...]) -> CheckResult:
    """Import the modules in a subprocess, because one built for another processor crashes on import."""
    command = [sys.executable, "-c", _IMPORT_SCRIPT, *module_names]
    process = subprocess.run(command, capture_output=True, text=True)
    attempted_imports = [line.strip() for line in process.stdout.splitlines()]
    if process.returncode:
        failed_module = (attempted_imports or ["raspireader_pad"])[-1]
        cause = (process.stderr.splitlines() or [f"it crashed with exit status {process.returncode}"])[-1]
        return CheckResult("fail", f"{failed_module} cannot be imported: {cause}", _LIBRARY_REMEDY)
    return CheckResult("ok", ", ".join(attempted_imports))


def check_permissions(system_root: Path, state_dir: Path, *, uses_cameras: bool) -> CheckResult:
    for pattern, group in _DEVICE_GROUPS.items() if uses_cameras else ():
        for device in (system_root / "dev").glob(pattern):
            if not os.access(device, os.R_OK | os.W_OK):
                detail = f"this user lacks read or write permission on {device}"
                return CheckResult("fail", detail, f"use sudo, or join the group {group}")
    if not state_dir.is_dir():
        remedy = "install the service, or pass another directory with --state-dir"
        return CheckResult("warn", f"state_dir {state_dir} does not exist yet", remedy)
    if state_dir.stat().st_mode & stat.S_IWOTH:
        detail = f"state_dir {state_dir} is world-writable, so any user could replace the model"
        return CheckResult("fail", detail, f"run `chmod o-w {state_dir}`")
    if not os.access(state_dir, os.R_OK | os.W_OK | os.X_OK):
        return CheckResult("fail", f"this user lacks read or write permission on {state_dir}", "use sudo")
    return CheckResult("ok", f"{state_dir} is writable by this user, and not world-writable")


def check_disk_space(state_dir: Path) -> CheckResult:
    candidates = (state_dir, *state_dir.absolute().parents)
    existing_directory = next(directory for directory in candidates if os.access(directory, os.F_OK))
    free_mb = shutil.disk_usage(existing_directory).free // 10**6
    detail = f"{free_mb:,} MB free at {existing_directory}"
    remedy = "erase old collections, or use a larger card"
    if free_mb < _MIN_FREE_MB:
        return CheckResult("fail", f"{detail} (minimum {_MIN_FREE_MB} MB)", remedy)
    if free_mb < _RECOMMENDED_FREE_MB:
        return CheckResult("warn", f"{detail} ({_RECOMMENDED_FREE_MB:,} MB recommended to collect)", remedy)
    return CheckResult("ok", detail)


def check_temperature_and_voltage(system_root: Path) -> CheckResult:
    for name_file in (system_root / "sys/class/hwmon").glob("*/name"):
        alarm_file = name_file.with_name("in0_lcrit_alarm")
        if name_file.read_text().strip() == "rpi_volt" and int(alarm_file.read_text()):
            remedy = "use the official power supply, with a short cable"
            return CheckResult("fail", "the supply voltage is too low", remedy)
    sensor_file = system_root / "sys/class/thermal/thermal_zone0/temp"
    if not sensor_file.exists():
        return CheckResult("skip", "this computer has no temperature sensor")
    temperature_c = int(sensor_file.read_text()) / 1000
    detail, remedy = f"{temperature_c:.0f} °C", "fit a heat sink or a fan, and open the case's vents"
    if temperature_c < _WARNING_TEMPERATURE_C:
        return CheckResult("ok", detail)
    return CheckResult(
        "fail" if temperature_c >= _THROTTLE_TEMPERATURE_C else "warn",
        f"{detail}; the processor throttles at {_THROTTLE_TEMPERATURE_C} °C",
        remedy,
    )
