"""The part of the state machine's state that survives a restart: the contact and the lockout."""

import logging
import time
from pathlib import Path

import msgspec

from raspireader_pad.filesystem import read_bounded, sync_path, write_atomically
from raspireader_pad.service.lockout import Lockout

log = logging.getLogger(__name__)

# These values are a stored format.
CONTACT_MARKER_FILE_NAME = "contact-in-use"
LOCKOUT_FILE_NAME = "lockout.json"


class _StoredLockout(msgspec.Struct):
    spoof_count: float
    remaining_s: float
    unix_time: float


class StateStore:
    def __init__(self, state_dir: Path) -> None:
        self._marker_path = state_dir / CONTACT_MARKER_FILE_NAME
        self._lockout_path = state_dir / LOCKOUT_FILE_NAME

    def load_contact(self) -> bool:
        """Return whether a finger on the platen may have been used by an earlier run."""
        # If the marker cannot be written, its absence proves nothing.
        return self._marker_path.exists() or not (self.save_contact(True) and self.save_contact(False))

    def save_contact(self, is_in_use: bool) -> bool:
        """Return whether the change was stored."""
        try:
            if is_in_use:
                self._marker_path.touch(0o600)
                sync_path(self._marker_path.parent)
            else:
                self._marker_path.unlink(missing_ok=True)
        except OSError as error:
            log.warning("%s cannot be updated: %s", self._marker_path, error.strerror)
            return False
        return True

    def load_lockout(self) -> Lockout:
        try:
            content = read_bounded(self._lockout_path, 4096, regular_only=True)
            stored = msgspec.json.decode(content, type=_StoredLockout)
        except FileNotFoundError:
            return Lockout()
        except (OSError, ValueError, msgspec.DecodeError) as error:
            log.warning("%s cannot be read, so the spoof count starts at 0: %s", self._lockout_path, error)
            return Lockout()
        elapsed_s = max(0.0, time.time() - stored.unix_time)  # a Pi's clock can go back at a restart
        return Lockout(stored.spoof_count, time.monotonic() + stored.remaining_s - elapsed_s)

    def save_lockout(self, lockout: Lockout) -> None:
        stored = _StoredLockout(lockout.spoof_count, lockout.end_time - time.monotonic(), time.time())
        try:
            write_atomically(self._lockout_path, msgspec.json.encode(stored), mode=0o600)
        except OSError as error:
            log.warning("%s cannot be updated: %s", self._lockout_path, error.strerror)
