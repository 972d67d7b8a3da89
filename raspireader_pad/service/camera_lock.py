"""Mutual exclusion on the cameras between the daemon and the `setup`, `geometry` and `collect` commands.

There are two lock files in the state directory. The process that has the cameras open holds the device
lock. A command also holds the lease lock, and the daemon keeps the cameras closed while that is held.
The kernel releases both locks if the command crashes.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from raspireader_pad.config import Config
from raspireader_pad.errors import ServiceError
from raspireader_pad.filesystem import FileLock

# These values are a stored format: processes of different releases must exclude each other.
DEVICE_LOCK_FILE_NAME = "cameras.lock"
LEASE_LOCK_FILE_NAME = "borrower.lock"

_LEASE_LOCK_TIMEOUT_S = 1.0  # the daemon briefly acquires the lease lock each time it polls it
_DEVICE_LOCK_TIMEOUT_S = 45.0  # long enough for the watchdog to kill a daemon whose camera hangs


class CameraLocks:
    def __init__(self, state_dir: Path) -> None:
        self.device_lock = FileLock(state_dir / DEVICE_LOCK_FILE_NAME)
        self.lease_lock = FileLock(state_dir / LEASE_LOCK_FILE_NAME)

    def is_lease_requested(self) -> bool:
        """Return whether a command holds the cameras or is waiting for them."""
        is_acquired = self.lease_lock.acquire()
        self.lease_lock.release()
        return not is_acquired

    def close(self) -> None:
        self.device_lock.close()
        self.lease_lock.close()


@contextmanager
def lease_cameras(config: Config) -> Iterator[None]:
    """Hold the cameras exclusively. A daemon reopens them afterwards, reading the profile again."""
    state_dir = Path(config.state_dir)
    try:
        locks = CameraLocks(state_dir)
    except FileNotFoundError:  # without a state directory, no daemon is running
        locks = None
    except PermissionError:
        raise ServiceError(f"permission denied on the camera locks in {state_dir}; use sudo") from None
    if locks is None:
        yield
        return
    with closing(locks):
        if not locks.lease_lock.acquire(_LEASE_LOCK_TIMEOUT_S):
            raise ServiceError("the cameras are in use by another setup or collect command; stop it first")
        if not locks.device_lock.acquire(_DEVICE_LOCK_TIMEOUT_S):
            raise ServiceError(
                f"the daemon did not release the cameras within {_DEVICE_LOCK_TIMEOUT_S:g} s;"
                " restart it, and try again"
            )
        yield
