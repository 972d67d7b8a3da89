"""Decide `ready`: whether a live finger would get `live` now."""

import math
import time

from raspireader_pad.readers.base import OVEREXPOSED_DETAIL, UNLIT_DETAIL
from raspireader_pad.service.audit_writer import AuditWriter
from raspireader_pad.service.messages import Blocker
from raspireader_pad.service.resources import CAMERAS_LEASED_ERROR, NO_MODEL_ERROR, ServiceResources
from raspireader_pad.service.state import Context, State
from raspireader_pad.service.state_machine import find_lockout_error, find_stall_error
from raspireader_pad.verdict import Reason, Result

_MAX_TOO_BRIGHT_COUNT = 3
# Only a finger can disprove such a series, and a client that waits for `ready` requests none.
TOO_BRIGHT_EXPIRY_S = 60.0


class ReadinessMonitor:
    def __init__(self, resources: ServiceResources, audit_writer: AuditWriter) -> None:
        self._resources = resources
        self._audit_writer = audit_writer
        self._too_bright_count = 0
        self._too_bright_time = -math.inf

    def record_result(self, result: Result) -> None:
        """Count the captures that only the detector finds overexposed, as in the direct view alone."""
        reader = self._resources.reader
        if result.score is not None:
            self._too_bright_count = 0
        elif result.reason is Reason.TOO_BRIGHT and reader and reader.is_camera and not reader.is_overexposed:
            self._too_bright_count += 1
            self._too_bright_time = time.monotonic()

    def find_blocker(self, state: State, context: Context) -> tuple[Blocker | None, str]:
        """Return what prevents a `live` verdict, if anything, and the status's `detail`."""
        reader, resource_error = self._resources.reader, context.blocking_error
        reader_error, audit_error = reader and reader.last_error, self._audit_writer.error
        is_overexposed = (reader and reader.is_overexposed) or (
            self._too_bright_count >= _MAX_TOO_BRIGHT_COUNT
            and context.now - self._too_bright_time < TOO_BRIGHT_EXPIRY_S
        )
        errors_by_blocker: dict[Blocker, object] = {
            "stall": find_stall_error(state, context),
            "model": resource_error is NO_MODEL_ERROR and resource_error,
            "maintenance": resource_error is CAMERAS_LEASED_ERROR and resource_error,
            "lights": reader_error == UNLIT_DETAIL and reader_error,
            "reader": resource_error or reader_error,
            "audit": context.config.audit.required and audit_error,
            "ambient_light": is_overexposed and OVEREXPOSED_DETAIL,
            "lockout": find_lockout_error(state, context),
        }
        blockers = ((blocker, str(error)) for blocker, error in errors_by_blocker.items() if error)
        return next(blockers, (None, audit_error or ""))
