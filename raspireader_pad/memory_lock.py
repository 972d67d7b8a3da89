"""Keep this process's memory, which holds fingerprints, out of swap."""

import ctypes
import logging
import os
import re
import resource
from functools import cache
from pathlib import Path

log = logging.getLogger(__name__)

# With MCL_ONFAULT, only pages that are used occupy memory. The values are those of Arm and x86.
_MCL_CURRENT, _MCL_FUTURE, _MCL_ONFAULT = 1, 2, 4


def list_swap_devices(system_root: Path = Path("/")) -> list[str]:
    swaps_file = system_root / "proc/swaps"
    lines = swaps_file.read_text().splitlines() if swaps_file.exists() else []
    return [line.split()[0] for line in lines[1:]]


def lock_memory() -> None:
    """Lock all current and future pages, or raise `OSError`."""
    unlimited = (resource.RLIM_INFINITY, resource.RLIM_INFINITY)
    # Under a finite limit, locking future pages would make allocations fail.
    if resource.getrlimit(resource.RLIMIT_MEMLOCK) != unlimited:
        try:
            resource.setrlimit(resource.RLIMIT_MEMLOCK, unlimited)
        except ValueError:
            raise PermissionError("RLIMIT_MEMLOCK is limited, and this user cannot raise it") from None
    if ctypes.CDLL(None, use_errno=True).mlockall(_MCL_CURRENT | _MCL_FUTURE | _MCL_ONFAULT):
        raise OSError(f"mlockall failed: {os.strerror(ctypes.get_errno())}")


def has_locked_memory(process_status: str) -> bool:
    """`process_status` is the content of /proc/PID/status."""
    return re.search(r"^VmLck:\s*[1-9]", process_status, re.MULTILINE) is not None


@cache
def warn_if_swappable() -> None:
    """Log one warning in a process that is about to hold real fingerprints in unlocked memory."""
    if list_swap_devices() and not has_locked_memory(Path("/proc/self/status").read_text()):
        log.warning(
            "camera frames may be written to swap, because memory is not locked; use sudo or the unit"
        )
