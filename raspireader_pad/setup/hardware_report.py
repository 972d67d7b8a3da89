"""`doctor --hardware`: run every check, and write a report that can be attached to a bug report."""

import platform
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import msgspec

from raspireader_pad.config import Config
from raspireader_pad.errors import ConfigError, PadError
from raspireader_pad.filesystem import write_atomically
from raspireader_pad.readers.configuration import get_profile_path, is_camera_reader, read_profile
from raspireader_pad.service.camera_lock import lease_cameras
from raspireader_pad.setup.check_result import CheckResult, Confirm, NamedResult
from raspireader_pad.setup.doctor import run_checks


def build_report_path() -> Path:
    return Path(f"raspireader-hardware-{datetime.now(UTC):%Y%m%dT%H%M%SZ}.json")


def run_hardware_checks(config: Config, confirm: Confirm, report_path: Path) -> Iterator[NamedResult]:
    """Yield the usual checks and then the interactive ones. An interrupted run leaves a partial report."""
    if not is_camera_reader(config.reader):
        raise ConfigError(f"--hardware requires the real cameras, but the reader is {config.reader}")
    if report_path.is_file():
        raise PadError(f"{report_path} already exists; choose another name or remove it")
    checks: list[dict[str, object]] = []
    report: dict[str, object] = {
        "complete": False,
        "version": _get_version(),
        "kernel": platform.release(),
        "checks": checks,
    }

    def write_report() -> None:
        write_atomically(report_path, msgspec.json.format(msgspec.json.encode(report)) + b"\n")

    write_report()
    # Written after each check, because a faulty driver can hang or kill the process.
    for name, result in _run_all_checks(config, confirm, report):
        checks.append({"check": name, **msgspec.structs.asdict(result)})
        write_report()
        yield name, result
    report["complete"] = True
    write_report()


def _run_all_checks(config: Config, confirm: Confirm, report: dict[str, object]) -> Iterator[NamedResult]:
    yield from run_checks(config)
    try:
        # Imported here so that a broken library is reported.
        from raspireader_pad.readers.device import list_camera_ids
        from raspireader_pad.setup.default_profile import detect_profile
        from raspireader_pad.setup.hardware_checks import HardwareChecks

        with lease_cameras(config):
            report["camera_ids"] = list_camera_ids()
            path = get_profile_path(config.state_dir)
            profile = read_profile(path) if path.exists() else detect_profile()
            if not profile.cameras:
                raise ConfigError(f"the profile {profile.name} has no cameras")
            hardware_checks = HardwareChecks(config, profile, confirm)
            report |= {"profile": profile, "control_limits": hardware_checks.control_limits}
            yield from hardware_checks.run_checks()
    except (ImportError, PadError, OSError) as error:
        yield "hardware", CheckResult("fail", str(error), "fix that error, and run doctor --hardware again")


def _get_version() -> str:
    try:
        return version("raspireader-pad")
    except PackageNotFoundError:  # run from a checkout
        return "unknown"
