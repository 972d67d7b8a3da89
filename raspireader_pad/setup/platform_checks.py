"""The `doctor` checks of swap and of the image signal processor's settings."""

from pathlib import Path

from raspireader_pad.config import Config
from raspireader_pad.errors import ConfigError
from raspireader_pad.memory_lock import has_locked_memory, list_swap_devices
from raspireader_pad.readers.configuration import get_profile_path, is_camera_reader, read_profile
from raspireader_pad.setup.check_result import CheckResult

_SERVICE_CGROUP = "sys/fs/cgroup/system.slice/raspireader-pad.service"
_SWAP_REMEDY = (
    "run `sudo deploy/install`, remove any LimitMEMLOCK= from `systemctl edit raspireader-pad`,"
    " and restart the service; or turn swap off"
)


def check_swap(system_root: Path) -> CheckResult:
    """Check the running service, because a setting in its unit can be without effect."""
    devices = ", ".join(list_swap_devices(system_root))
    if not devices:
        return CheckResult("ok", "this computer has no swap")
    cgroup = system_root / _SERVICE_CGROUP
    process_ids = _read_if_exists(cgroup / "cgroup.procs").split()
    statuses = [_read_if_exists(system_root / "proc" / pid / "status") for pid in process_ids]
    if not any(statuses):
        remedy = "run doctor again while the service runs"
        return CheckResult("warn", f"{devices} is swap, and the service is not running to be checked", remedy)
    if _read_if_exists(cgroup / "memory.swap.max").strip() == "0":
        return CheckResult("ok", f"MemorySwapMax=0 keeps the service out of {devices}")
    # `systemctl reload` adds a process, which handles no frames.
    if any(map(has_locked_memory, statuses)):
        return CheckResult("ok", f"the service's memory is locked, which keeps it out of {devices}")
    detail = f"the service's memory is not locked, so fingerprints can be written to {devices}"
    return CheckResult("fail", detail, _SWAP_REMEDY)


def check_processing(config: Config) -> CheckResult:
    if not is_camera_reader(config.reader):
        return CheckResult("skip", "the configured reader does not use the cameras")
    try:
        profile = read_profile(get_profile_path(config.state_dir))
    except ConfigError:
        return CheckResult("skip", "fix the profile check first")
    if stages := profile.processing.list_enabled_stages():
        return CheckResult(
            "warn",
            f"the image processor alters the texture that is scored: {', '.join(stages)} enabled",
            "run `raspireader-pad setup --no-processing`, collect into a new directory, train, and install"
            " that model; the current model suits only the current settings",
        )
    return CheckResult("ok", "denoise, sharpening, adaptive contrast and adaptive lens shading are off")


def _read_if_exists(path: Path) -> str:
    try:
        return path.read_text()
    except (FileNotFoundError, ProcessLookupError):
        return ""
