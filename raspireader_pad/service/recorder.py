"""What the daemon records: the audit trail, its stored state, captures, metrics and the journal."""

import hashlib
import logging
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from raspireader_pad.readers.configuration import get_profile_path, is_camera_reader
from raspireader_pad.service.audit import create_change_record
from raspireader_pad.service.audit_writer import AuditWriter, PendingRecord
from raspireader_pad.service.captures import CaptureWriter, get_captures_directory
from raspireader_pad.service.lockout import Lockout
from raspireader_pad.service.messages import Status, VerdictMessage
from raspireader_pad.service.resources import Snapshot
from raspireader_pad.service.state import ScoringOutcome
from raspireader_pad.service.stored_state import StateStore
from raspireader_pad.service.systemd import verdict_log
from raspireader_pad.verdict import Verdict

log = logging.getLogger(__name__)


class Recorder:
    """After construction, no method waits for the disk."""

    def __init__(self, snapshot: Snapshot, state_dir: Path, stack: ExitStack) -> None:
        config = snapshot.config
        self._recorded_settings: dict[str, Any] = {}
        self.state_store = StateStore(state_dir)
        self.audit_writer = stack.enter_context(closing(AuditWriter(state_dir, config.audit)))
        self._capture_writer = stack.enter_context(
            closing(CaptureWriter(get_captures_directory(state_dir), config.captures))
        )
        self._metrics = None
        if config.metrics:
            from raspireader_pad.service.metrics import MetricsExporter

            exporter = MetricsExporter(config.metrics, state_dir, self._capture_writer, self.audit_writer)
            self._metrics = stack.enter_context(closing(exporter))
        self.record_change("start", snapshot)
        # The first status must already reflect a full disk or a damaged database.
        self.audit_writer.flush_queue(timeout_s=60)

    def record_change(self, event: str, snapshot: Snapshot) -> None:
        """Apply `snapshot`, and audit the settings that differ from the previous call's."""
        config, detector = snapshot
        self.audit_writer.settings, self._capture_writer.settings = config.audit, config.captures
        if self._metrics and detector:
            self._metrics.drift_monitor.set_model(detector.model)
        digest = detector.model.digest if detector else None
        settings = msgspec.to_builtins(config) | {"model_digest": digest}
        if is_camera_reader(config.reader):
            with suppress(OSError):
                profile = get_profile_path(config.state_dir).read_bytes()
                settings["profile_sha256"] = hashlib.sha256(profile).hexdigest()
        previous, self._recorded_settings = self._recorded_settings, settings
        if changed := {key: value for key, value in settings.items() if (key, value) not in previous.items()}:
            self.audit_writer.submit_record(PendingRecord(create_change_record(event, digest, changed)))

    def record_sent_verdict(
        self, message: VerdictMessage, record_number: int | None, outcome: ScoringOutcome
    ) -> None:
        if record_number is not None and outcome.presentation:
            self._capture_writer.submit_capture(outcome.presentation, message.verdict, record_number)
        if self._metrics:
            self._metrics.record_verdict(message, outcome.quality)
        if verdict_log.handlers:
            fields = {"id": message.id, "record": record_number}
            fields |= {
                name: getattr(message, name) for name in ("verdict", "reason", "score", "model", "detail")
            }
            verdict_log.log(
                logging.WARNING if message.verdict is Verdict.FAULT else logging.INFO,
                f"{message.verdict}: {message.reason}",
                extra={
                    f"PAD_{key.upper()}": str(value) for key, value in fields.items() if value is not None
                },
            )

    def record_spoof(self, lockout: Lockout) -> None:
        # The audit thread stores the count before the spoof's record, and so before its reply.
        self.audit_writer.submit_task(partial(self.state_store.save_lockout, lockout))
        if (delay_s := round(lockout.end_time - time.monotonic(), 1)) > 0:
            log.warning(
                "repeated spoofs: locked out for %g s", delay_s, extra={"PAD_LOCKOUT_S": str(delay_s)}
            )
            if self._metrics:
                self._metrics.lockout_counter.inc()

    def record_status(self, status: Status) -> None:
        if self._metrics:
            self._metrics.status = status
