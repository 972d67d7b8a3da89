"""Turn a decided verdict into its audit record, its reply and its event, and send guidance."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from raspireader_pad.service.audit import create_audit_record
from raspireader_pad.service.audit_writer import PendingRecord
from raspireader_pad.service.guidance import build_guidance
from raspireader_pad.service.messages import VerdictMessage
from raspireader_pad.service.recorder import Recorder
from raspireader_pad.service.resources import ServiceResources
from raspireader_pad.service.state import Reply, SendGuidance
from raspireader_pad.service.transport import EventPublisher, RequestSocket
from raspireader_pad.verdict import DEFAULT_LEVEL, Verdict


@dataclass(frozen=True)
class _UnsentVerdict:
    message: VerdictMessage
    pending_record: PendingRecord
    audit_start_time: float


class VerdictDispatcher:
    def __init__(
        self,
        resources: ServiceResources,
        request_socket: RequestSocket,
        publisher: EventPublisher,
        recorder: Recorder,
    ) -> None:
        self._resources = resources
        self._request_socket = request_socket
        self._publisher = publisher
        self._recorder = recorder
        self._unsent_by_token: dict[int, _UnsentVerdict] = {}
        self.verdict_counts = dict.fromkeys(Verdict, 0)

    def audit_verdict(self, reply: Reply, on_done: Callable[[str | None], None]) -> None:
        """Queue the audit record. Another thread calls `on_done` with the write's error, or None."""
        job, result, detector = reply.job, reply.outcome.result, self._resources.detector
        if detector and result.model is None:
            threshold = detector.model.manifest.get_threshold(result.level or DEFAULT_LEVEL)
            result = replace(result, model=detector.model.digest, threshold=threshold)
        simulated = result.simulated or self._resources.simulated
        result = replace(result, simulated=simulated, reader_id=self._resources.config.reader_id)
        message = VerdictMessage.from_result(result, job.request_id, reply.outcome.captured_at)
        message = message.replace_image_info(reply.outcome.image_info)
        record = create_audit_record(message, job.sender.identity if job.sender else None)
        # A verdict that requires its record is withheld if the write fails, so that record is not retried.
        pending_record = PendingRecord(record, is_retried=not reply.requires_record, on_done=on_done)
        self._unsent_by_token[job.token] = _UnsentVerdict(message, pending_record, time.monotonic())
        self._recorder.audit_writer.submit_record(pending_record)

    def send_guidance(self, effect: SendGuidance) -> None:
        guidance = build_guidance(effect, self._resources.config.reader_id)
        if effect.job.is_guided and effect.job.sender:
            self._request_socket.send_reply(effect.job.sender, guidance)
        self._publisher.publish_event("guidance", guidance)

    def send_verdict(self, reply: Reply) -> None:
        unsent = self._unsent_by_token.pop(reply.job.token)
        sender, image = reply.job.sender, reply.outcome.result.image
        audit_ms = round(1000 * (time.monotonic() - unsent.audit_start_time), 3)
        message = replace(unsent.message, timings_ms=unsent.message.timings_ms | {"audit": audit_ms})
        self.verdict_counts[message.verdict] += 1
        if sender:
            self._request_socket.send_reply(sender, message, image)
        # The image for a request goes only to its sender, never to subscribers.
        if self._resources.config.publish_images and not sender:
            self._publisher.publish_event("verdict", message, image)
        else:
            self._publisher.publish_event("verdict", message.replace_image_info(None))
        self._recorder.record_sent_verdict(message, unsent.pending_record.record_number, reply.outcome)
